"""Class names, and the best classes of a result."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnhal.hal import TensorInfo
from nnhal.hal.errors import invalid
from nnhal.hal.tensor import Array

_NUMBERED = re.compile(r"(\d+)[\s:,;]+(.+)")


def read_labels(path: Path) -> list[str]:
    """One name a line, in class order or each behind its class's number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise invalid(f"{path} is not UTF-8 text: save it as UTF-8") from error
    lines = [line.strip() for line in text.rstrip().split("\n")]
    numbered = [_NUMBERED.fullmatch(line) for line in lines if line]
    names = {int(match[1]): match[2] for match in numbered if match}
    if sorted(names) == list(range(len(numbered))):
        return [names[number] for number in range(len(names))]
    return lines


def names_of(classes: Array, info: TensorInfo, labels: Sequence[str]) -> list[str]:
    """The label of each element, or its number if it has none."""
    numbers = _real(classes, info).ravel().tolist()
    return [
        labels[int(each)] if each.is_integer() and 0 <= each < len(labels) else f"{each:g}"
        for each in numbers
    ]


def top_classes(scores: Array, info: TensorInfo, count: int) -> list[list[tuple[int, float]]]:
    """For each row, its best classes with their scores as real numbers."""
    rows = _real(scores, info).reshape(-1, scores.shape[-1])
    return [
        [(int(index), float(row[index])) for index in np.argsort(-row, kind="stable")[:count]] for row in rows
    ]


def _real(array: Array, info: TensorInfo) -> Array:
    return info.quantization.dequantize(array) if info.quantization else array.astype(np.float64)
