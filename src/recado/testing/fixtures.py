"""The pytest plugin. Define `recado_bus` and `recado_db`, and ask for `recado_kit`."""

from typing import Any

import pytest

from recado.messaging.bus import Bus
from recado.messaging.handle import handle_for
from recado.testing.kit import AsyncKit, Kit


@pytest.fixture
def recado_bus() -> Bus:
    """The bus under test."""
    pytest.fail("Define a fixture `recado_bus` that returns your bus.", pytrace=False)


@pytest.fixture
def recado_db() -> Any:
    """The connection or session that the test writes on."""
    pytest.fail("Define a fixture `recado_db` that gives the test's connection.", pytrace=False)


@pytest.fixture
def recado_kit(recado_bus: Bus, recado_db: Any) -> Kit | AsyncKit:
    """A `Kit`, or an `AsyncKit` if the connection is async."""
    handle = handle_for(recado_db.__class__)
    return (AsyncKit if handle and not handle.blocking else Kit)(recado_bus, recado_db)
