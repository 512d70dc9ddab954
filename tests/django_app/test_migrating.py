"""The schema through `manage.py migrate`."""

import pkgutil
from importlib import import_module

import pytest

import recado
from recado.integrations.django import migrations as package
from recado.operations import Operator
from recado.stores.shared.schema import migrations


@pytest.mark.parametrize("dialect", ["postgresql", "sqlite"])
def test_each_version_of_the_schema_has_its_own_django_migration(dialect):
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    steps = [import_module(f"{package.__name__}.{name}").Migration.operations for name in names]
    pinned = [[op.version for op in step if hasattr(op, "version")] for step in steps]
    assert list(filter(None, pinned)) == [[migration.version] for migration in migrations(dialect)]


def test_migrate_installs_the_schema_where_routers_allow(project):
    Operator(project.urls["the-books"]).migrate()
    output = project.shell("""
        call("sqlmigrate", "recado", "0001")
        for alias in connections:
            call("migrate", database=alias, verbosity=0)
        publish(Sold("tea"))
        call("migrate", "recado", "zero", verbosity=0)
        call("migrate", verbosity=0)
        call("makemigrations", "--check")
    """)
    assert "dead_letters (" in output and "No changes detected" in output
    assert Operator(project.urls["default"]).migrate() == []
    assert Operator(project.urls["default"]).status()["outbox"]["pending"] == 1
    with pytest.raises(recado.SchemaError):
        Operator(project.urls["archive"]).status()
