import pytest
from till.models import Awaited, Copied, Sold, notes, publish

COMMITTING = pytest.mark.django_db(transaction=True, databases=["default", "the-books"])


@pytest.mark.parametrize("run", [1, 2, *(pytest.param(n, marks=COMMITTING) for n in (3, 4, 5))])
def test_the_kit_needs_no_glue_and_leaves_nothing(recado_kit, run):
    publish(Sold("a"), Awaited("b"), Copied("c"))
    assert len(recado_kit.published()) == recado_kit.drain() == 3
    assert (notes(), notes("the-books")) == (["a", "a committed", "b awaited"], ["c copied"])
