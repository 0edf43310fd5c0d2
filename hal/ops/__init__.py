"""Every operator's definition, a file for each family. See `definition` for how one is written."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from nnhal.hal.errors import invalid
from nnhal.hal.ops.definition import OPERATORS, Operator
from nnhal.hal.ops.plugins import load_plugins


@functools.cache
def all_operators() -> Mapping[str, Operator]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    load_plugins()
    return OPERATORS


def find_operator(name: str) -> Operator:
    if name not in all_operators():
        raise invalid(f"there is no operator called {name!r}")
    return OPERATORS[name]
