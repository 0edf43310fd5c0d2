"""Prints docs/operators.md from the operators' definitions. `make operators` saves it."""

import inspect
import sys
import textwrap
from collections.abc import Iterator

from nnhal.hal.ops import all_operators
from nnhal.hal.ops.control import IF, WHILE
from nnhal.hal.ops.definition import Operator
from nnhal.hal.ops.signature import Signature
from nnhal.server.kernels.compiler.engines import ENGINE_OF_EXTENSION, EngineName
from nnhal.server.kernels.litert.coverage import CONDITIONS, LOWERED

_INTRODUCTION = f"""\
# Operators

<!-- Written by `make operators` from the definitions in hal/ops/. -->

nnhal runs all 106 operations of the HAL, and the extension operators listed after them. A signature gives the
operands in the HAL's order, and its names are the keywords of `ModelBuilder` and `run_op`:

```python
import numpy as np
from nnhal.client import embedded

image = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
with embedded() as device:
    [pooled] = device.run_op("MAX_POOL_2D", [image], filter_w=2, filter_h=2, stride_w=2, stride_h=2)
assert pooled.ravel().tolist() == [5, 7, 13, 15]
```

## Reading a signature

| Notation | Meaning |
|---|---|
| `x: T` | A type variable. Its choices are listed below the signature; in a table, each row is one |
| `int`, `float`, `bool` | The scalars INT32, FLOAT32 and BOOL |
| `T[1-4]` | The ranks allowed. Without brackets, any rank |
| `T[nhwc]` | Rank 4: batch, height, width, channels; or batch, channels, height, width when `nchw` is set |
| `\\|` | The operand list may end here |
| `name?`, `*name` | An operand that may be omitted; one or more operands |
| `= 1` | The value when the list ends early, and the builder's default |

| Parameter | Values |
|---|---|
| `fused` | 0 none, 1 ReLU, 2 clamp to [-1, 1], 3 ReLU6. Int32 arithmetic takes only 0 |
| `activation` | The same, and 4 tanh, 6 sigmoid |
| `padding` | 1 or `"same"`: enough for ceil(extent / stride) outputs. 2 or `"valid"`: none |
| `axis`, `axes` | Negative ones count from the end, except in PACK |
| int32 `bias` | In steps of the input's scale times the weights'. It declares that scale, or 0 |

Any operand may arrive at run time. An illegal value gives INVALID_ARGUMENT: from preparation if it is a
constant parameter, and otherwise from the execution. A result of rank 0 has shape [1], except RANK's.

An output keeps its input's quantization in the operators that only move, pick, clamp, pool or average
values, except that CONCATENATION, SELECT, MAXIMUM and MINIMUM rescale. SOFTMAX and LOGISTIC give scale 1/256
and the lowest zero point; TANH and L2_NORMALIZATION give scale 1/128 and the middle one.

## Engines

`litert, numpy` means that LiteRT runs the operation, given
{CONDITIONS}.
Its numpy kernel takes over otherwise, and where the table limits LiteRT, which would compute something else.
`plan` is the server's own loop; branches and bodies use the other engines.
A prepared model's `partitions` say where each of its operations went.
"""


def _engines(operator: Operator) -> str:
    if operator in (IF, WHILE):
        return EngineName.PLAN
    tuned = ENGINE_OF_EXTENSION.get(operator.extension)
    if operator.extension is None:
        tuned = EngineName.LITERT if operator.name in LOWERED else None
    return ", ".join(filter(None, [tuned, EngineName.NUMPY if operator.function else None]))


def _limits(operator: Operator) -> str:
    types, condition = LOWERED.get(operator.name, ((), ""))
    return "; ".join(filter(None, [*(f"not {kind.name}" for kind in types), condition]))


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _types(signature: Signature) -> str:
    columns = {f"`{name}`": [kind.name for kind in kinds] for name, kinds in signature.columns.items()}
    if len(columns) > 1:
        return _table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
    return "".join(f"{name}: {', '.join(kinds)}" for name, kinds in columns.items())


def _wrapped(signature: Signature) -> str:
    """Lines break between parameters only."""
    glued = signature.text.replace(": ", ":~").replace(" = ", "~=~").replace("-> ", "->~")
    return textwrap.fill(glued, 100, subsequent_indent="    ", break_on_hyphens=False).replace("~", " ")


def _section(operator: Operator) -> Iterator[str]:
    yield f"### {operator.name}"
    if operator.function and operator.function.__doc__:
        yield inspect.cleandoc(operator.function.__doc__)
    forms: dict[str, list[str]] = {}  # by their types, which they often share
    for signature in operator.signatures:
        forms.setdefault(_types(signature), []).append(_wrapped(signature))
    for types, texts in forms.items():
        yield "\n".join(["```text", *texts, "```"])
        yield types


def _link(operator: Operator) -> str:
    return f"[{operator.name}](#{operator.name.lower()})"


def page() -> str:
    operators = sorted(all_operators().values(), key=lambda operator: operator.name)
    built_in = [each for each in operators if each.extension is None]
    extensions = [
        each for each in operators if (each.extension or "").startswith("nnhal.")
    ]  # and no plug-ins
    blocks = [
        _INTRODUCTION.strip(),
        "## HAL operations",
        _table(
            ["Operation", "Code", "Engines", "Limits on LiteRT"],
            [[_link(x), f"{x.code:d}", _engines(x), _limits(x)] for x in built_in],
        ),
        "## Extension operators",
        "A payload holds an operator's attributes: a message of `protos/v1/`, sent as its last input.",
        _table(
            ["Operator", "Extension", "Code", "Operands", "Payload", "Engines"],
            [
                [
                    f"`{each.name}`",
                    f"`{each.extension}`",
                    str(each.code),
                    " or ".join(f"`{signature.text}`" for signature in each.signatures),
                    each.payload.__name__ if each.payload else "",
                    _engines(each),
                ]
                for each in extensions
            ],
        ),
        "## Signatures",
        *(block for operator in built_in for block in _section(operator) if block),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    sys.stdout.write(page())
