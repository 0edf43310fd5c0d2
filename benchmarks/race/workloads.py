"""The models and inputs that are raced."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import triton, triton_model
from benchmarks.race.laps import Inputs
from nnhal.client import Preprocess
from nnhal.hal import ModelBuilder
from tests.data import DATA

MODELS = DATA / "models"


@dataclass(frozen=True)
class Workload:
    title: str
    file: str | None  # a .tflite file in MODELS, or one of MiniLM's .onnx files; None echoes the input
    make_inputs: Callable[[], list[np.ndarray]]  # each with a first axis of 1
    tolerance: float = 0
    preprocess: Preprocess | None = None

    @functools.cached_property
    def path(self) -> Path | None:
        if self.file and self.file.endswith(".onnx"):
            return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", self.file))
        return MODELS / self.file if self.file else None

    @functools.cached_property
    def inputs(self) -> Inputs:
        return tuple(self.make_inputs())

    @functools.cached_property
    def expected(self) -> np.ndarray:
        if not self.path:
            return self.inputs[0]
        return triton_model.load(str(self.path), threads=1, nv12=bool(self.preprocess))(*self.inputs)

    def for_triton(self, configuration: triton.Configuration) -> triton.Model:
        return triton.Model(self.path, self.inputs, self.expected, configuration, nv12=bool(self.preprocess))

    def for_nnhal(self, scratch: Path) -> Path:
        if self.path:
            return self.path
        b = ModelBuilder()
        x = b.input("x", self.inputs[0].shape, "uint8")
        b.build(y=b.op("tensor.identity", x)).save(scratch / "echo.nnhal")
        return scratch / "echo.nnhal"

    def check(self, output: np.ndarray | None, who: object) -> None:
        expected = self.expected
        if not np.array_equal(output, expected):
            np.testing.assert_allclose(
                np.float64(output), np.float64(expected), 0, self.tolerance, err_msg=str(who), strict=True
            )


def echo(title: str, size: int) -> Workload:
    return Workload(title, None, lambda: [_noise(size)])


def sentence(tokens: int) -> list[np.ndarray]:
    """MiniLM's token ids, attention mask and token types."""
    ids = np.random.default_rng(0).integers(1000, 30_000, (1, tokens))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def _photo(width: int, height: int) -> np.ndarray:
    image = cv2.imread(str(MODELS / "photo_grace_hopper.bmp"), cv2.IMREAD_COLOR_RGB)
    return cv2.resize(image, (width, height))[None]


def _nv12_frame(width: int, height: int) -> np.ndarray:
    planes = cv2.cvtColor(_photo(width, height)[0], cv2.COLOR_RGB2YUV_I420)
    return np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(-1, width)])[None]


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)


WORKLOADS = {
    "hello": Workload(
        "hello_world float32", "tflm_hello_world_f32.tflite", lambda: [np.ones((1, 1), np.float32)], 1e-5
    ),
    "kws": Workload(
        "kws int8",
        "tiny_kws_dscnn_int8.tflite",
        lambda: [(_noise(49, 10, 1) // 32 + 79).view(np.int8)],  # near the zero point, so no score saturates
    ),
    "vww": Workload(
        "vww96 float32", "tiny_vww96_f32.tflite", lambda: [_photo(96, 96) / np.float32(255)], 1e-5
    ),
    "mobilenet": Workload(
        "MobileNet v2 int8", "coral_mobilenet_v2_224_int8_ptq.tflite", lambda: [_photo(224, 224)]
    ),
    "minilm8": Workload("MiniLM int8 .onnx", "onnx/model_quantized.onnx", lambda: sentence(64), 1e-4),
    "minilm": Workload("MiniLM float32 .onnx", "onnx/model.onnx", lambda: sentence(64), 1e-4),
}
# The two sides round pixels differently, which moves a score by a few of its 256 steps.
CAMERA = Workload(
    "1080p NV12 to MobileNet scores",
    WORKLOADS["mobilenet"].file,
    lambda: [_nv12_frame(1920, 1080)],
    8,
    Preprocess("NV12", (1920, 1080)),
)
ECHO = echo("6 MB there and back", 6 * 10**6)
