"""The kernels of the four visual graphs. Each imports, and so compiles, only what it uses."""

from collections.abc import Sequence

import cv2
import numpy as np

from nnhal.hal.ev.visual import VisualStage
from nnhal.hal.ops.context import OpContext
from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.transfers import flat_bytes


class _Graph:
    """Deals with descriptors, batches and routing, leaving one frame's work to a subclass."""

    def __init__(self, stage: VisualStage) -> None:
        cv2.setNumThreads(0)  # the device decides what runs in parallel
        self.stage, self.payload = stage, stage.payload

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        self.descs = [layout.desc for layout in self.stage.layouts(shapes)]
        rows, width = self.descs[0].sizes
        return self.workspace(rows // self.stage.batch, width)

    def __call__(self, context: OpContext) -> None:
        stage, inputs = self.stage, []
        for index, (desc, element) in enumerate(zip(self.descs, stage.elements, strict=True)):
            data = flat_bytes(context.tensor(index)).data
            rows: Array = np.ndarray(desc.sizes, element, data, desc.addr, desc.strides_bytes)
            inputs.append(np.require(rows, requirements=["C", "A"]).reshape(stage.batch, -1, desc.sizes[1]))
        results = [np.zeros(shape, output.element) for output, shape in stage.results]
        for frame in range(stage.batch):
            self.run([each[frame] for each in inputs], [each[frame] for each in results], context.workspace)
        context.outputs = [results[index] for index in stage.order]

    def workspace(self, height: int, width: int) -> list[Array]:
        return []

    def run(self, inputs: list[Array], results: list[Array], workspace: Sequence[Array]) -> None:
        raise NotImplementedError


class _Histogram(_Graph):
    def run(self, inputs: list[Array], results: list[Array], workspace: Sequence[Array]) -> None:
        # OpenCV counts in float32, which is exact up to the 4096 x 4096 pixels allowed.
        results[0][:] = cv2.calcHist(inputs, [0], None, [256], [0, 256]).ravel()


class _Corners(_Graph):
    """grider_fast, and track_descriptor, which adds a second result."""

    def __init__(self, stage: VisualStage) -> None:
        from nnhal.server.kernels.ev import corners

        super().__init__(stage)
        self.corners = corners

    def workspace(self, height: int, width: int) -> list[Array]:
        return self.corners.workspace(height, width)

    def run(self, inputs: list[Array], results: list[Array], workspace: Sequence[Array]) -> None:
        listing, *descriptors = results
        margin = self.corners.BRIEF_MARGIN if descriptors else 0
        features = self.corners.detect(
            inputs[0], self.payload.threshold, self.payload, margin, workspace, listing
        )
        if descriptors:
            self.corners.describe(inputs[0], features, descriptors[0])


class _Tracker(_Graph):
    def __init__(self, stage: VisualStage) -> None:
        from nnhal.server.kernels.ev import klt

        super().__init__(stage)
        self.klt = klt
        self.detector = _Corners(stage).corners if self.payload.detect_new_features else None

    def workspace(self, height: int, width: int) -> list[Array]:
        """Two pyramids without their bases, then what the detector needs."""
        shapes = self.klt.level_shapes(height, width, self.payload.max_level)
        pyramids = [np.empty(shape, np.uint8) for shape in 2 * shapes]
        return pyramids + (self.detector.workspace(height, width) if self.detector else [])

    def run(self, inputs: list[Array], results: list[Array], workspace: Sequence[Array]) -> None:
        payload, top = self.payload, self.payload.max_level
        previous, current, points = (
            [inputs[0], *workspace[:top]],
            [inputs[1], *workspace[top : 2 * top]],
            inputs[2],
        )
        for level in range(top):
            self.klt.halve(previous[level], previous[level + 1])
            self.klt.halve(current[level], current[level + 1])
        flow, alive = results[0], results[1].reshape(-1)
        alive[:] = 1
        for level in range(top, -1, -1):
            settings = level, payload.win_half, payload.max_iters
            self.klt.refine(previous[level], current[level], points, *settings, flow, alive)
        flow[alive == 0] = 0
        flow += points
        alive &= ((flow >= 0) & (flow <= np.array(inputs[0].shape[::-1]) - 1)).all(axis=1)
        if self.detector:
            self.detector.detect(
                inputs[1], payload.fast_threshold, payload, 0, workspace[2 * top :], results[2]
            )


GRAPHS = {
    "feature_histogram": _Histogram,
    "grider_fast": _Corners,
    "track_descriptor": _Corners,
    "track_klt": _Tracker,
}
