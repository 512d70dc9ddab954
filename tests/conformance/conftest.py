"""Runs each `async def` test here on every store and handle, or on `@only(...)` some."""

import inspect
from contextlib import closing

import pytest

from tests.conformance.kits import KITS


@pytest.fixture(params=KITS)
def kit(request):
    store = request.param.partition("-")[0]
    with closing(KITS[request.param](request.getfixturevalue(f"{store}_url"))) as kit:
        yield kit


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    fixtures["kit"].run(
        test(**{name: fixtures[name] for name in inspect.signature(test).parameters})
    )
    return True
