"""Checks on what comes with a prepare call or an execution."""

from collections.abc import Sequence

from nnhal.hal import (
    ExecutionConfig,
    ExecutionPreference,
    ExtensionNameAndPrefix,
    PrepareModelConfig,
    Priority,
    TokenValuePair,
)
from nnhal.hal.enums import BYTE_SIZE_OF_CACHE_TOKEN, MAXIMUM_LOOP_TIMEOUT_DURATION_NS
from nnhal.hal.errors import invalid, require


def check_prepare_config(config: PrepareModelConfig) -> None:
    require(
        config.preference in list(ExecutionPreference),
        f"the preference must be 0 to 2, got {config.preference}",
    )
    require(config.priority in list(Priority), f"the priority must be 0 to 2, got {config.priority}")
    require(0 <= config.max_batch <= 1024, f"max_batch must be 0 to 1024, got {config.max_batch}")
    _check_hints(config.compilation_hints, config.extension_name_to_prefix)


def check_execution_config(config: ExecutionConfig) -> None:
    if not -1 <= config.loop_timeout_duration_ns <= MAXIMUM_LOOP_TIMEOUT_DURATION_NS:
        raise invalid(
            f"the loop timeout must be at most 15 s, or -1, got {config.loop_timeout_duration_ns} ns"
        )
    if config.execution_hints or config.extension_name_to_prefix:
        _check_hints(config.execution_hints, config.extension_name_to_prefix)


def checked_token(token: bytes) -> bytes | None:
    """None for a token that asks for no caching."""
    size = BYTE_SIZE_OF_CACHE_TOKEN
    require(len(token) in (0, size), f"a cache token has {size} bytes, got {len(token)}")
    return token if any(token) else None


def _check_hints(hints: Sequence[TokenValuePair], extensions: Sequence[ExtensionNameAndPrefix]) -> None:
    require(len({hint.token for hint in hints}) == len(hints), "a hint's token is given twice")
    names, prefixes = {each.name for each in extensions}, {each.prefix for each in extensions}
    require(
        len(names) == len(prefixes) == len(extensions), "extension names and prefixes must pair one to one"
    )
    require(all(prefix < 2**15 for prefix in prefixes), "an extension prefix must be below 32768")
