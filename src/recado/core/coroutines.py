"""Running one coroutine from both blocking and asyncio code."""

import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, TypeVar, cast

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose every await blocks rather than suspends, on this thread."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    coroutine.close()
    raise RuntimeError("A coroutine that was driven without an event loop tried to suspend.")


async def result_of(call: Any) -> Any:
    """What a driver's method gave, whether that driver is blocking or async."""
    return await call if inspect.isawaitable(call) else call


@types.coroutine
def in_context(context: Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine with its own context variables, at a fraction of a task's cost."""
    step: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            signal = context.run(step, value)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            step, value = coroutine.send, (yield signal)
        except BaseException as error:
            step, value = coroutine.throw, error
