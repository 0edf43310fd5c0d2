import os
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytest

from nnhal.hal import HalError, serde
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.context import MemsetWorkspace, OpArgDef, OpContext, OpImplMode
from nnhal.hal.ops.plugins import OpAttribute, OpAttributes, plugin_operator
from nnhal.hal.ops.signature import Signature
from tests.data import ROOT


@dataclass
class Everything:
    text: str = "é"
    flag: bool = True
    count: int = -3
    size: np.uint64 = 2**63
    single: np.float32 = 0.5
    double: float = 1
    element: np.dtype = np.float16
    axes: Sequence[int] = ()
    sizes: list[np.uint64] = (1,)
    weights: tuple[float, ...] = (1, 2.5)
    mask: Sequence[bool] = (True, False)
    mode: OpImplMode = OpImplMode.HIGH_PRECISION


def accumulate(context):
    [total] = context.workspace
    total += context.tensor(0)
    context.outputs = [total]


def define(**changes):
    arguments = {
        "extension": "org.example",
        "code": 1,
        "signature": Signature("x: any -> any"),
        "attributes": Everything,
        "outputs": lambda inputs, attributes: [inputs[0].info],
        "kernel": accumulate,
    }
    return plugin_operator("example.sum", **arguments | changes)


@pytest.mark.parametrize(("kind", "expected"), [(list, [1, 2, 3]), (MemsetWorkspace, [1, 1, 1])])
def test_a_kernel_gets_typed_attributes_and_one_workspace(kind, expected):
    operator = define(workspace=lambda inputs, attributes: kind([np.zeros(1, np.float32)]))
    x = Value.constant(np.float32([1]))
    node = operator.node([x], [replace(x)], operator.decode_payload(operator.encode_payload(Everything())))
    kernel, context, results = operator.kernel(node), OpContext(node=node, inputs=[x.data], outputs=[]), []
    for _ in expected:
        kernel(context)
        results += context.outputs
    assert np.ravel(results).tolist() == expected
    attributes = context.get_op_arg(OpArgDef.ATTR)
    assert [arg.type for arg in attributes] == list(range(3, 14))
    assert [arg.value for arg in attributes][:7] == ["é", True, -3, 2**63, 0.5, 1, np.dtype("float16")]
    assert context.get_op_arg(OpArgDef.OPTION) == ((14, OpImplMode.HIGH_PRECISION, "mode"),)


def test_attributes_of_the_wrong_type_are_refused_by_name():
    for name, value in [("count", 1.5), ("text", 1), ("axes", ["a"]), ("double", [1.0])]:
        with pytest.raises(HalError, match=f"{name} must be"):
            define().encode_payload(Everything(**{name: value}))
    for name, tag, ints in [("count", 8, [1]), ("count", 5, []), ("other", 5, [1])]:
        with pytest.raises(HalError, match=name):
            define().decode_payload(
                serde.to_bytes(OpAttributes(attributes=[OpAttribute(name=name, type=tag, ints=ints)]))
            )
    for changes in [{"extension": "Example"}, {"extension": "nnhal.ev"}, {"code": 2**16}]:
        with pytest.raises(HalError, match=next(iter(changes))):
            define(**changes)


CLIENT = """
import numpy as np, pytest
from nnhal.client import embedded
from nnhal.hal import HalError, ModelBuilder

builder = ModelBuilder()
model = builder.build(builder.op("example.moving_average", builder.input("x", (None,)), window=2))
with embedded() as device:
    assert "org.example.signal" in [each.name for each in device.get_supported_extensions()]
    [y] = device.run_op("example.moving_average", [np.float32([[1, 2, 6, 1]])], window=3, gain=2)
    assert y.dtype == "float32" and y.tolist() == [[6, 6]]
    model = device.prepare(model)
    assert [model.run(x)[0].tolist() for x in ([1, 3, 5], [2, 4], [0, 0, 2])] == [[2, 4], [3], [0, 1]]
    with pytest.raises(HalError, match="INVALID_ARGUMENT.*window must be at most"):
        model.run([1])
"""


def test_the_example_package_works_through_a_server_beside_a_broken_one(tmp_path):
    """The package is put on the path with the metadata that an installer would write."""
    package = ROOT / "examples/plugin"
    [(group, entries)] = tomllib.loads((package / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    metadata = tmp_path / "example-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    lines = [f"[{group}]", "broken = no_such_module:OPERATOR", *map(" = ".join, entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{package}"}
    done = subprocess.run(
        [sys.executable, "-c", CLIENT], env=os.environ | path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no_such_module" in done.stderr
