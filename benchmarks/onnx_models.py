"""ONNX models through a server: MiniLM prepared cold and by token, and the memory that a 1 GB model takes."""

import contextlib
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from huggingface_hub import hf_hub_download

from nnhal.client import embedded

ROUNDS = 5
LAYERS, WIDTH = 64, 2048  # 1 GiB of float32


def prepare_seconds(path: str) -> tuple[float, float]:
    """In a new server, with an empty cache, and then again."""
    with tempfile.TemporaryDirectory() as cache, embedded(cache_dir=cache) as device:
        device.run_op("NEG", [np.ones(1, np.float32)])  # so that the server has finished starting
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            with device.prepare(path):
                seconds.append(time.perf_counter() - start)
        return seconds[0], statistics.median(seconds[1:])


def write_large_model(path: Path) -> None:
    nodes = [onnx.helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(LAYERS)]
    ends = [
        [onnx.helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, WIDTH])] for n in (0, LAYERS)
    ]
    graph = onnx.helper.make_graph(nodes, "large", *ends)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    with path.open("wb") as file:  # Concatenated protobuf messages merge.
        file.write(model.SerializeToString())
        for n in range(LAYERS):
            weights = onnx.numpy_helper.from_array(np.roll(np.eye(WIDTH, dtype=np.float32), n, 0), f"w{n}")
            file.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[weights])).SerializeToString())


def server_bytes() -> int:
    """Its processes' own memory, and their anonymous files, which they may not have mapped. Linux only."""
    total, files = 0, {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            memory = process.memory_info()
            total += memory.rss - memory.shared
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                if link.readlink().name.startswith("memfd:"):
                    files[link.stat().st_ino] = link.stat().st_size
    return total + sum(files.values())


def peak_over_size() -> float:
    with tempfile.TemporaryDirectory() as folder, embedded(cache_dir=folder) as device:
        write_large_model(path := Path(folder) / "large.onnx")
        samples, done = [], threading.Event()

        def watch() -> None:
            while not done.wait(0.01):
                samples.append(server_bytes())

        threading.Thread(target=watch, daemon=True).start()
        with device.prepare(path) as model:
            assert model.run(np.ones((1, WIDTH), np.float32))[0].sum() == WIDTH
            done.set()
            return max(*samples, server_bytes()) / path.stat().st_size


def main() -> None:
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    cold, cached = map(statistics.median, zip(*(prepare_seconds(minilm) for _ in range(ROUNDS)), strict=True))
    print("| Figure | Value |\n|---|---|")
    print(f"| MiniLM (90 MB), cold prepare | {cold * 1e3:,.0f} ms |")
    print(
        f"| MiniLM, prepare by token while resident | {cached * 1e3:,.0f} ms ({cached / cold:.3f} of cold) |"
    )
    print(
        f"| Server's peak memory to prepare and run a 1 GiB model | {peak_over_size():.2f} times its size |"
    )


if __name__ == "__main__":
    main()
