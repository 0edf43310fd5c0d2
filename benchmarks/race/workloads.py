"""The models and inputs that are raced."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from benchmarks import triton, triton_model
from nnhal.client import Preprocess
from nnhal.hal import ModelBuilder
from tests.data import DATA

MODELS = DATA / "models"
_MOBILENET = MODELS / "coral_mobilenet_v2_224_int8_ptq.tflite"


@dataclass(frozen=True)
class Workload:
    title: str
    path: Path | None  # None echoes the input
    make_input: Callable[[], np.ndarray]  # with a first axis of 1
    tolerance: float = 0
    preprocess: Preprocess | None = None
    in_flight: int = 64  # for throughput

    @functools.cached_property
    def x(self) -> np.ndarray:
        return self.make_input()

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return self.in_process(threads=1)(self.x) if self.path else self.x

    def in_process(self, threads: int) -> Callable[[np.ndarray], np.ndarray]:
        return triton_model.load(str(self.path), threads, nv12=bool(self.preprocess))

    def for_triton(self, configuration: triton.Configuration) -> triton.Model:
        return triton.Model(self.path, self.x, self.expected, configuration, nv12=bool(self.preprocess))

    def for_nnhal(self, scratch: Path) -> Path:
        if self.path:
            return self.path
        b = ModelBuilder()
        b.build(y=b.op("tensor.identity", b.input("x", self.x.shape, "uint8"))).save(scratch / "echo.nnhal")
        return scratch / "echo.nnhal"

    def check(self, output: np.ndarray | None, who: object) -> None:
        expected = self.expected
        if not np.array_equal(output, expected):
            np.testing.assert_allclose(
                np.float64(output), np.float64(expected), 0, self.tolerance, err_msg=str(who), strict=True
            )


def _photo(width: int, height: int) -> np.ndarray:
    image = cv2.imread(str(MODELS / "photo_grace_hopper.bmp"), cv2.IMREAD_COLOR_RGB)
    return cv2.resize(image, (width, height))[None]


def _nv12_frame(width: int = 1920, height: int = 1080) -> np.ndarray:
    planes = cv2.cvtColor(_photo(width, height)[0], cv2.COLOR_RGB2YUV_I420)
    return np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(-1, width)])[None]


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)


WORKLOADS = {
    "kws": Workload(
        "kws int8",
        MODELS / "tiny_kws_dscnn_int8.tflite",
        lambda: (_noise(49, 10, 1) // 32 + 79).view(np.int8),  # near the zero point, so no score saturates
    ),
    "vww": Workload(
        "vww96 float32", MODELS / "tiny_vww96_f32.tflite", lambda: _photo(96, 96) / np.float32(255), 1e-5
    ),
    "mobilenet": Workload("MobileNet v2 int8", _MOBILENET, lambda: _photo(224, 224)),
    # The two sides round pixels differently, which moves a score by a few of its 256 steps.
    "camera": Workload(
        "1080p NV12 to MobileNet scores", _MOBILENET, _nv12_frame, 8, Preprocess("NV12", (1920, 1080)), 16
    ),
}
PAYLOADS = {
    f"echo-{title.replace(' ', '')}": Workload(title, None, functools.partial(_noise, size))
    for title, size in {
        "1 kB": 10**3,
        "30 kB": 3 * 10**4,
        "1 MB": 10**6,
        "6 MB": 6 * 10**6,
        "25 MB": 25 * 10**6,
    }.items()
}
