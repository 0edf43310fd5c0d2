"""Lets one async test drive the blocking client and the asyncio one."""

import asyncio
import inspect
import time

from nnhal.hal import HalError


async def value_of(returned):
    return await returned if inspect.isawaitable(returned) else returned


async def error_of(call, *args, **kwargs):
    """The text of the HalError that the call must end in."""
    try:
        result = await value_of(call(*args, **kwargs))
    except HalError as error:
        return str(error)
    raise AssertionError(f"expected an error, got {result!r}")


async def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
