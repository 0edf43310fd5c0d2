"""What lets one client serve blocking and asyncio callers.

The client is written once, as coroutines that wait only through a Runtime. Under asyncio they are awaited.
The blocking runtime's waits block instead of suspending, so there a coroutine finishes in a single step.
"""

import functools
import re
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

if TYPE_CHECKING:
    from nnhal.client.endpoint import Endpoint

P = ParamSpec("P")
T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]


class Waiter(Protocol):
    """One wait, woken at most once."""

    def wake(self, _: object = None, /) -> None: ...

    async def wait(self, timeout: float | None) -> None: ...


class Channel(Protocol):
    """gRPC with serialized messages. Every failure is a HalError."""

    async def call(self, method: str, request: bytes, timeout: float | None, metadata: Metadata) -> bytes: ...

    async def upload(
        self, method: str, requests: Iterable[bytes], timeout: float | None, metadata: Metadata
    ) -> bytes: ...

    async def exchange(
        self,
        method: str,
        next_request: Callable[[], Coroutine[Any, Any, bytes | None]],
        on_reply: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        """Runs a bidirectional stream to its end. A request of None half-closes it."""

    async def close(self) -> None: ...


class Runtime(Protocol):
    def channel(self, endpoint: "Endpoint") -> Channel: ...

    def waiter(self) -> Waiter: ...

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None: ...

    def soon(self, callback: Callable[[], object]) -> None:
        """For finalizers, which may run on any thread and under any lock."""

    async def offload(self, function: Callable[[], T]) -> T:
        """For work that would hold up an event loop."""

    async def pause(self) -> None:
        """Lets the client's background work take a turn."""

    def deliver(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """What a public method returns: the result, or something to await."""


class Blocking:
    """The flavour whose methods return their results."""


class Asyncio:
    """The flavour whose methods are awaited."""


F = TypeVar("F", bound=Blocking | Asyncio)


class Flavoured(Generic[F]):
    _runtime: Runtime


class Resource(Flavoured[F]):
    """Closed at the end of a `with` or `async with` block."""

    async def _close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._runtime.deliver(self.__aexit__(*failure))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self._close()


class Awaited(Coroutine[Any, Any, T]):
    """A coroutine that `async with` can take directly, if its result is a Resource."""

    __slots__ = ("_coroutine", "_resource")

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._resource: Any = await self._coroutine
        return self._resource

    def __aexit__(self, *failure: object) -> Awaitable[None]:
        return self._resource.__aexit__(*failure)  # type: ignore[no-any-return]


class operation(Generic[P, T]):
    """A public method, which blocks or is awaited as its object's flavour says."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @functools.wraps(method)
        def public(instance: Flavoured[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return instance._runtime.deliver(method(instance, *args, **kwargs))

        self._public = public

    @overload
    def __get__(self, instance: Flavoured[Blocking], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Flavoured[Asyncio], owner: type) -> Callable[P, Awaited[T]]: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        return self._public if instance is None else types.MethodType(self._public, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._public)  # from here on an ordinary method; `__get__` gives it its type


class hal_method(operation[P, T]):
    """An operation that the HAL defines, and that therefore also answers to the HAL's own spelling."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        setattr(owner, re.sub(r"_(\w)", lambda match: match[1].upper(), name), self._public)
