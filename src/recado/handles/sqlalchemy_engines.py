"""The engines that recado makes when the application has given it none."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from sqlalchemy import URL, NullPool

from recado.core.database import Database
from recado.core.extras import load

_engines: dict[tuple[object, ...], Any] = {}


def own_engine(create: Callable[..., Any], database: Database, driver: str, pooled: bool) -> Any:
    """One per database, so that its connections share compiled statements."""
    key = (create, database.url(database.options), driver, pooled)
    if key not in _engines:
        path = database.location if database.dialect == "sqlite" else None
        _engines[key] = create(
            URL.create(f"{database.dialect}+{driver}", database=path),
            poolclass=NullPool,
            hide_parameters=True,
            connect_args=_connect_arguments(database, driver, pooled),
        )
    return _engines[key]


def _connect_arguments(database: Database, driver: str, pooled: bool) -> dict[str, Any]:
    if database.dialect == "sqlite":
        return {"check_same_thread": False}
    if driver == "asyncpg":
        arguments: dict[str, Any] = load("recado.handles.asyncpg:connect_arguments")(
            database, pooled=pooled
        )
        if pooled:
            arguments["prepared_statement_cache_size"] = 0
            arguments["prepared_statement_name_func"] = lambda: f"recado_{uuid4().hex}"
        return arguments
    url = load("recado.handles.psycopg:conninfo")(database)
    arguments = load("psycopg.conninfo:conninfo_to_dict")(url)
    return {**arguments, "prepare_threshold": None} if pooled and driver == "psycopg" else arguments
