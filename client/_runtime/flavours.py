"""How one public class serves both clients: its methods return results, or things to await."""

import functools
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from nnhal.client._runtime.base import Coro, Runtime

P = ParamSpec("P")
T = TypeVar("T")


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

    def __init__(self, coroutine: Coro[T]) -> None:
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


class api_method(Generic[P, T]):
    """A public method, which blocks or is awaited as its object's flavour says."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coro[T]]) -> None:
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
        setattr(owner, name, self._public)  # a plain method is quicker; `__get__` is left to give its type
