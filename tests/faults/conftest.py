import pytest

pytest.register_assert_rewrite("tests.faults.stage")

from tests.faults.stage import Stage  # noqa: E402


@pytest.fixture
def stage(database_url, processes):
    """A stage on each store in turn."""
    return Stage(database_url, processes)


@pytest.fixture
def on_sqlite(sqlite_url, processes):
    return Stage(sqlite_url, processes)


@pytest.fixture
def on_postgres(postgres_url, processes):
    return Stage(postgres_url, processes)


@pytest.fixture
def stage_for(request):
    """Gives a stage on the store that a kind of handle belongs to."""
    return lambda handle: request.getfixturevalue(
        "on_sqlite" if handle == "sqlite3" else "on_postgres"
    )
