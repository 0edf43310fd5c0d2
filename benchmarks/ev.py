"""EV and CVU kernels beside numpy and OpenCV, in one process and on one thread.

Usage: python -m benchmarks.ev [fused] [preproc] [visual]
"""

import itertools
import statistics
import sys
import time
from functools import partial

import cv2
import numpy as np
from ml_dtypes import bfloat16

from nnhal.hal.graph.single_op import single_op_model
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run

SIZES = {"224x224": (224, 224), "640x640": (640, 640), "1080p": (1920, 1080), "4K": (3840, 2160)}
TILE_HEIGHT, TILE_WIDTH = 16, 32
SCALE, ZERO_POINT = np.float32(57.3), -14
MEAN, STDDEV = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
MOST_BYTES = 2**30


def kernel(name, inputs, **attributes):
    """One operator as a server's plan runs it, the allocation of its result included."""
    model, arrays = single_op_model(name, inputs, requested_run_target="EV74", **attributes)
    instance = compile_model(model, CompileOptions()).instantiate()
    return lambda: instance(arrays, Run())[0]


def medians(*contestants, seconds=0.25):
    """Microseconds for each. They take turns, and each turn starts with a call that is not counted."""
    times, end = [[] for _ in contestants], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 2:
        for contestant, taken in zip(contestants, times, strict=True):
            if not taken or taken[-1] < 0.01:
                contestant()
            start = time.perf_counter()
            contestant()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e6 for taken in times]


def table(header, rows):
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def tile(x, encoding):
    _, width, channels = x.shape
    if encoding != "COMPACT_CHANNELS" and channels % 16:
        x = np.pad(x, [(0, 0), (0, 0), (0, -channels % 16)])
    lanes = 16 if encoding == "CBLOCK16" else x.shape[2]
    split = x.view(np.uint8).reshape(
        -1, TILE_HEIGHT, width // TILE_WIDTH, TILE_WIDTH, x.shape[2] // lanes, lanes, x.itemsize
    )
    return split.transpose(0, 2, 4, 1, 3, 6, 5).reshape(-1)


def untile(tiled, shape, dtype, encoding):
    height, width, channels = shape
    stored = channels if encoding == "COMPACT_CHANNELS" else channels + -channels % 16
    lanes = 16 if encoding == "CBLOCK16" else stored
    split = tiled.reshape(
        height // TILE_HEIGHT, width // TILE_WIDTH, stored // lanes, TILE_HEIGHT, TILE_WIDTH, -1, lanes
    )
    whole = np.ascontiguousarray(split.transpose(0, 3, 1, 4, 2, 6, 5))
    return whole.reshape(height, width, -1).view(dtype)[..., :channels]


def quantize(x):
    return np.clip(np.rint(x * SCALE) + ZERO_POINT, -128, 127).astype(np.int8)


def fused_row(x, encoding):
    layout = {"tile_sizes": (TILE_HEIGHT, TILE_WIDTH, x.shape[2]), "encoding": encoding, "shape": x.shape}
    scale = {"q_scale": float(SCALE), "q_zp": ZERO_POINT}
    quanttess, casttess = (
        kernel("ev.quanttess", [x], round_off=1, **layout, **scale),
        kernel("ev.casttessellate", [x], **layout),
    )
    q, short = quanttess(), casttess()
    for ours, plain, tiled in [
        (quanttess, lambda: tile(quantize(x), encoding), q),
        (casttess, lambda: tile(x.astype(bfloat16), encoding), short),
        (
            kernel("ev.detessdequant", [q], **layout, **scale),
            lambda: (untile(q, x.shape, np.int8, encoding).astype(np.float32) - ZERO_POINT) * (1 / SCALE),
            q,
        ),
        (
            kernel("ev.detessellatecast", [short], **layout),
            lambda: untile(short, x.shape, bfloat16, encoding).astype(np.float32),
            short,
        ),
    ]:
        assert np.array_equal(ours(), plain())
        mine, numpy, copy = medians(ours, plain, max(x, tiled, key=lambda each: each.nbytes).copy)
        verdict = "" if numpy >= 4 * mine or mine <= 2 * copy else " (short)"
        yield f"{mine:,.0f} / {numpy / mine:.1f}x / {mine / copy:.2f}{verdict}"


def fused_rows():
    for size, channels in itertools.product(("224x224", "640x640", "4K"), (3, 16, 85)):
        shape = (*SIZES[size][::-1], channels)
        if 4 * np.prod(shape) <= MOST_BYTES:
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            for encoding in ("COMPACT_CHANNELS", "PADDED_HWC_C16", "CBLOCK16")[: 1 if channels == 16 else 3]:
                yield [f"{size}x{channels}", encoding, *fused_row(x, encoding)]


def fused():
    print("Microseconds / speed beside plain numpy / time beside a copy of the larger side. With 16 channels")
    print("the three encodings are one.\n")
    table(["Tensor", "Encoding", "quanttess", "casttess", "detessdequant", "detesscast"], fused_rows())


def scene(width, height):
    """Overlapping shapes on a smooth ground, for corners about as dense as a photo's."""
    rng = np.random.default_rng(0)
    image = cv2.resize(
        rng.integers(0, 256, (9, 16, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC
    )
    for _ in range(width * height // 1000):
        corners = rng.integers(0, (width, height)) + rng.integers(-25, 25, (3, 2))
        cv2.fillPoly(image, [corners], rng.integers(0, 256, 3).tolist(), cv2.LINE_AA)
    return image


def plain_preproc(frame, size, letterbox):
    image = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    width, height = size
    inner = min(height, -(-image.shape[0] * width // image.shape[1])) if letterbox else height
    top = (height - inner) // 2
    image = cv2.copyMakeBorder(
        cv2.resize(image, (width, inner)), top, height - inner - top, 0, 0, cv2.BORDER_CONSTANT
    )
    steps = (image.astype(np.float32) - np.float32(255 * MEAN)) * np.float32(float(SCALE) / (255 * STDDEV))
    return tile(np.clip(np.rint(steps) + ZERO_POINT, -128, 127).astype(np.int8), "COMPACT_CHANNELS")


def preproc_rows():
    for source, target, letterbox in [
        *itertools.product(["1080p"], ["224x224", "640x640"], [False, True]),
        *itertools.product(["4K"], ["224x224", "640x640", "4K"], [False]),
    ]:
        width, height = SIZES[source]
        planar = cv2.cvtColor(scene(width, height), cv2.COLOR_RGB2YUV_I420)
        frame = np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(-1, width)])
        ours = kernel(
            "cvu.preproc",
            [frame],
            input_img_type="NV12",
            shape=(*SIZES[target][::-1], 3),
            aspect_ratio=int(letterbox),
            channel_mean=MEAN,
            channel_stddev=STDDEV,
            output_dtype="INT8",
            q_scale=float(SCALE),
            q_zp=ZERO_POINT,
            tile_sizes=(TILE_HEIGHT, TILE_WIDTH, 3),
        )
        plain = partial(plain_preproc, frame, SIZES[target], letterbox)
        assert np.array_equal(ours(), plain())
        mine, theirs = medians(ours, plain)
        yield [
            source,
            target + letterbox * ", letterbox",
            f"{mine:,.0f}",
            f"{theirs:,.0f}",
            f"{theirs / mine:.1f}x",
        ]


def preproc():
    print("NV12 to normalized, tiled int8. Both give the same bytes.\n")
    table(["Frame", "Canvas", "preproc, µs", "OpenCV and numpy, µs", "Speed"], preproc_rows())


def visual_rows():
    detector = cv2.FastFeatureDetector_create(30, nonmaxSuppression=True)
    stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 0.03)
    for size in ("224x224", "640x640", "4K"):
        width, height = SIZES[size]
        before = cv2.cvtColor(scene(width, height), cv2.COLOR_RGB2GRAY)
        after = cv2.warpAffine(before, np.float32([[1, 0, 2.25], [0, 1, -1.5]]), (width, height))
        # Only points that stay clear of the border on every level, so that both trackers do all the work.
        levels = 1 if width < 640 else 3
        margin = 17 << levels
        listing = kernel("cvu.grider_fast", [before[margin:-margin, margin:-margin]])()[0]
        points = listing[1:].reshape(-1, 3)[: listing[0], :2] + margin
        for name, ours, theirs in [
            ("FAST", kernel("cvu.grider_fast", [before]), partial(detector.detect, before)),
            (
                f"KLT, {len(points)} points",
                kernel("cvu.track_klt", [before, after, points], num_points=len(points), max_level=levels),
                partial(
                    cv2.calcOpticalFlowPyrLK,
                    before,
                    after,
                    np.float32(points),
                    None,
                    maxLevel=levels,
                    criteria=stop,
                ),
            ),
        ]:
            mine, opencv = medians(ours, theirs)
            yield [name, size, f"{mine:,.0f}", f"{opencv:,.0f}", f"{mine / opencv:.2f}"]


def visual():
    print("Our FAST also thins its features to 500; OpenCV's returns them all, as Python objects.\n")
    table(["Graph", "Image", "Ours, µs", "OpenCV, µs", "Time beside OpenCV"], visual_rows())


if __name__ == "__main__":
    cv2.setNumThreads(0)
    parts = {"fused": fused, "preproc": preproc, "visual": visual}
    for part in sys.argv[1:] or parts:
        parts[part]()
