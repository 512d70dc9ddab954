import os

# Before the application is imported, so that tests keep out of its own database.
os.environ["DATABASE_URL"] = os.environ.get("TEST_DATABASE_URL", "sqlite:///test.db")

import pytest
from fastapi.testclient import TestClient
from shop import web
from shop.database import SessionLocal, engine
from shop.migrate import migrate
from shop.services import Mailer


@pytest.fixture(scope="session", autouse=True)
def tables():
    migrate()


@pytest.fixture
def db():
    """A session whose commits are all rolled back when the test ends."""
    with engine.connect() as connection, SessionLocal(bind=connection) as session:
        connection.begin()
        yield session


@pytest.fixture
def recado_bus():
    return web.bus


@pytest.fixture
def recado_db(db):
    return db


@pytest.fixture
def client(db):
    web.app.dependency_overrides[web.open_session] = lambda: db
    return TestClient(web.app, headers={"X-Tenant": "acme"})


class FakeMailer(list):
    def send(self, to, text):
        self.append((to, text))


@pytest.fixture
def mails(recado_kit):
    recado_kit.provide(Mailer, mailer := FakeMailer())
    return mailer
