"""`python -m shop.migrate`. A real application would use Alembic."""

from shop.bus import make_bus
from shop.database import Base, engine


def migrate() -> None:
    Base.metadata.create_all(engine)
    make_bus().migrate()


if __name__ == "__main__":
    migrate()
