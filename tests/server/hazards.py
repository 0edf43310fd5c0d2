"""An operator plug-in that crashes, hangs or exhausts its process, as a native runtime might."""

import ctypes
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnhal.hal import TensorInfo
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.ops.plugins import plugin_operator
from nnhal.hal.ops.signature import Signature
from tests.data import ROOT

HARMLESS, HARMFUL = np.zeros(1, np.float32), np.ones(1, np.float32)
_hoard = []
FAULTS = {
    "crash": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "die after forking": lambda: os.register_at_fork(after_in_parent=FAULTS["die"]),
    "kill all on forking": lambda: os.register_at_fork(
        after_in_child=FAULTS["hang"], after_in_parent=lambda: os.killpg(0, signal.SIGKILL)
    ),
    "freeze": lambda: ctypes.PyDLL(None).sleep(600),  # with the GIL held
    "hang": lambda: time.sleep(600),
    "dawdle": lambda: time.sleep(1),
    "exhaust": lambda: [np.empty(2**26, np.uint8) for _ in range(64)],
    "swell": lambda: [(_hoard.append(np.ones(2**23, np.uint8)), time.sleep(0.002)) for _ in range(2**10)],
    "hoard": lambda: _hoard.append(np.ones(100 * 2**20, np.uint8)),
}


@dataclass(frozen=True)
class Plan:
    fault: str
    on_load: bool


def _meet(fault):
    with Path(os.environ["HAZARDS_MET"]).open("a") as met:
        print(os.getpid(), file=met)
    FAULTS[fault]()


def _load(inputs, plan):
    if plan.on_load:
        _meet(plan.fault)
    return []


def _run(context):
    if (context.inputs[0] > 0).any():
        _meet(context.attributes["fault"])
    context.outputs = [context.inputs[0] + 1]


HAZARD = plugin_operator(
    "test.hazard",
    extension="test.hazards",
    code=0,
    signature=Signature("x: any -> any"),
    outputs=lambda inputs, plan: [inputs[0].info],
    kernel=_run,
    attributes=Plan,
    workspace=_load,
)


def hazard(fault, *, on_load=False):
    """Otherwise the fault comes with a positive input, such as HARMFUL."""
    x, y = (Value.of(TensorInfo(name=name, shape=(1,), dtype=HARMLESS.dtype)) for name in "xy")
    return to_model(Graph(nodes=[HAZARD.node([x], [y], Plan(fault, on_load))], inputs=[x], outputs=[y]))


def with_hazards(folder):
    """Arguments for a server's process, so that it finds the plug-in installed."""
    (record := folder / "hazards-1.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text("Name: hazards\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[nnhal.operators]\nhazard = {__name__}:HAZARD\n")
    return {
        "env": {**os.environ, "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "HAZARDS_MET": str(folder / "met")}
    }
