"""Installs and runs Triton and perf_analyzer, from NVIDIA's wheels, in benchmarks/.peers.

That build of Triton has only its Python backend, through which it runs the same engines as nnhal does.
"""

import contextlib
import csv
import importlib.metadata
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import uv

from nnhal.protos.kserve.datatypes import DATATYPES

PEERS = Path(__file__).resolve().parent / ".peers"
CORES = len(os.sched_getaffinity(0))
_PACKAGES = PEERS / "triton"
_SERVER = _PACKAGES / "pytriton/tritonserver"
_LIBRARIES = _PACKAGES / "nvidia_pytriton.libs"
_MODEL_PY = f"""import sys
sys.path[:0] = {[str(_PACKAGES), str(PEERS.parent.parent)]!r}
from benchmarks.triton_model import TritonPythonModel
"""
_START_SECONDS = 120


@dataclass(frozen=True)
class Configuration:
    instances: int = 1
    threads: int = 1
    batching: bool = False
    extra: str = ""  # more lines for config.pbtxt

    def __str__(self) -> str:
        return f"{self.instances} x {self.threads} threads" + ", batching" * self.batching


CONFIGURATIONS = list(
    dict.fromkeys(
        [Configuration(count, 1, batching) for count in (1, CORES) for batching in (False, True)]
        + [Configuration(1, CORES)]
    )
)


@dataclass(frozen=True)
class Model:
    """To clients its inputs are "x0", "x1" and so on, and its output is "y". All have a first axis of 1."""

    path: Path | None  # a .tflite or .onnx file; None echoes the input
    inputs: Sequence[np.ndarray]  # examples, for their dtypes and shapes
    y: np.ndarray
    configuration: Configuration = Configuration()
    nv12: bool = False
    jpeg: bool = False

    def config(self) -> str:
        chosen = self.configuration
        load = {
            "path": self.path and str(self.path),
            "threads": chosen.threads,
            "nv12": self.nv12,
            "jpeg": self.jpeg,
        }
        *inputs, y = (
            f"data_type: TYPE_{DATATYPES[array.dtype.name]} dims: {list(array.shape[1:])}"
            for array in (*self.inputs, self.y)
        )
        return f"""
            backend: "python"
            max_batch_size: 64
            {" ".join(f'input {{ name: "x{i}" {x} }}' for i, x in enumerate(inputs))}
            output {{ name: "y" {y} }}
            instance_group {{ kind: KIND_CPU count: {chosen.instances} }}
            parameters {{ key: "load" value {{ string_value: {json.dumps(json.dumps(load))} }} }}
            {"dynamic_batching {}" * chosen.batching}
            {chosen.extra}
        """


def install() -> None:
    """It takes about 500 MB."""
    engines = [f"{name}=={importlib.metadata.version(name)}" for name in ("ai-edge-litert", "onnxruntime")]
    stamp, wanted = PEERS / "installed", f"{engines} {sys.version}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing Triton in {PEERS}", file=sys.stderr)
    shutil.rmtree(PEERS, ignore_errors=True)
    pip = [uv.find_uv_bin(), "pip", "install", "-q", "--python", sys.executable, "--compile-bytecode"]
    for folder, *requirements in (
        (_PACKAGES, *engines, "numpy<2", "opencv-python-headless"),  # the backend is built against numpy 1
        (_PACKAGES, "--no-deps", "nvidia-pytriton==0.7.0"),
        (PEERS / "client", "--no-deps", "tritonclient==2.41.1"),  # a release with perf_analyzer in it
    ):
        subprocess.run([*pip, "--target", folder, *requirements], check=True)
    stubs = _SERVER / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copytree(stubs, _SERVER / "backends/python", dirs_exist_ok=True)
    # perf_analyzer needs two libraries that Triton's wheel has under other names.
    for name in ("libb64.so.0d", "libcudart.so.12"):
        (PEERS / "client" / name).symlink_to(next(_LIBRARIES.glob(name.split(".")[0] + "-*")))
    stamp.write_text(wanted)


@dataclass(frozen=True)
class Triton:
    target: str
    process: subprocess.Popen[bytes]
    started: float  # by time.perf_counter


@contextlib.contextmanager
def serve(models: Mapping[str, Model], *flags: str) -> Iterator[Triton]:
    """A Triton on loopback, once it has loaded the models under their names."""
    install()
    with tempfile.TemporaryDirectory() as repository, tempfile.TemporaryFile("w+") as log:
        for name, model in models.items():
            (version := Path(repository, name, "1")).mkdir(parents=True)
            (version / "model.py").write_text(_MODEL_PY)
            (version.parent / "config.pbtxt").write_text(model.config())
        with socket.create_server(("127.0.0.1", 0)) as free:
            host, port = free.getsockname()
        regions = f"triton-{Path(repository).name}-"
        command = [
            _SERVER / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={_SERVER / 'backends'}",
            f"--grpc-address={host}",
            f"--grpc-port={port}",
            "--grpc-infer-allocation-pool-size=128",  # reuses the buffers of all that are in flight
            "--allow-http=false",
            "--allow-metrics=false",
            f"--backend-config=python,shm-region-prefix-name={regions}",
            "--log-info=false",
            "--disable-auto-complete-config",
            *flags,
        ]
        environment = os.environ | {
            "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{_LIBRARIES}",
            "PYTHONHOME": sys.base_prefix,
            "OPENBLAS_NUM_THREADS": "1",
        }
        started = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0) as process:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _listening(host, port):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RuntimeError(f"Triton did not start:\n{log.read()[-4000:]}")
                    time.sleep(0.002)
                yield Triton(f"{host}:{port}", process, started)
            finally:
                _stop(process, regions)


def perf_analyzer(target: str, model: str, *flags: str, in_flight: int = 64, seconds: float = 1.5) -> float:
    """Inferences per second on any KServe server, over three windows. `flags` may add "--streaming"."""
    install()
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as report:
        command = [
            PEERS / "client/bin/perf_analyzer",
            *("-i", "grpc", "-u", target, "-m", model, "-f", report.name, "--async", *flags),
            f"--concurrency-range={in_flight}",
            f"--measurement-interval={max(1, round(seconds * 1e3 / 3))}",
            "--stability-percentage=999",
        ]
        environment = os.environ | {"LD_LIBRARY_PATH": str(PEERS / "client")}
        ran = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=4 + 2 * seconds
        )
        if ran.returncode:
            raise RuntimeError(f"perf_analyzer failed:\n{ran.stdout}{ran.stderr}")
        return float(next(csv.DictReader(report))["Inferences/Second"])


def _listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _stop(process: subprocess.Popen[bytes], regions: str) -> None:
    """An orderly exit takes seconds, and the backend's processes and shared memory outlive a crash."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for region in Path("/dev/shm").glob(f"{regions}*"):
        region.unlink()
