"""The four visual graphs: a histogram, FAST corners, BRIEF descriptors and KLT tracking."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnhal.hal.errors import concerning, require
from nnhal.hal.ev.descriptors import EvTensorDesc
from nnhal.hal.ev.families import Family
from nnhal.hal.ev.layout import Layout, checked
from nnhal.hal.ev.payload import CvuStagePayload
from nnhal.hal.ev.stage import DTYPE_CODES, Output, Stage, in_range, is_plain
from nnhal.hal.tensor import Shape, dtype_named, format_shape, known

_ANY = 2**31 - 1
# The least, the most and the default.
_SETTINGS = {
    "threshold": (0, 255, 30),
    "fast_threshold": (0, 255, 30),
    "max_features": (1, 65536, 500),
    "grid_x": (1, _ANY, 8),
    "grid_y": (1, _ANY, 6),
    "min_px_dist": (0, _ANY, 10),
    "descriptor_words": (8, 8, 8),
    "num_points": (1, 65536, -1),
    "win_half": (1, 15, 10),
    "max_iters": (1, 1000, 30),
    "max_level": (0, 4, 3),
    "detect_new_features": (0, 1, 0),
}
_SIDES = {
    "feature_histogram": (1, 4096),
    "grider_fast": (7, 4096),
    "track_descriptor": (31, 2048),
    "track_klt": (7, 4096),
}


class VisualStage(Stage):
    """Its `payload` has the defaults filled in."""

    def __init__(self, family: Family, payload: CvuStagePayload, dtypes: Sequence[str]) -> None:
        tracks = family.name == "track_klt"
        self.input_name = "prev_image" if tracks else "input_image"
        self.elements = ["uint8", "uint8", "int32"] if tracks else ["uint8"]
        super().__init__(family, payload, len(self.elements))
        self.input_names = [self.input_name, "cur_image", "input_points"][: len(self.elements)]
        require(
            list(dtypes) == self.elements,
            f"{', '.join(self.input_names)} must be {', '.join(self.elements)}, got {', '.join(dtypes)}",
        )
        require(
            self.input_dtype in (None, "uint8", "int8"), f"input_dtype must be UINT8, got {self.input_dtype}"
        )
        require(
            len(payload.input_tensors) in (0, len(dtypes)),
            f"input_tensors must describe {len(dtypes)} tensors",
        )
        in_range("batch_size", self.batch, 1, 64)
        settings: dict[str, Any] = {
            field: in_range(
                field, default if (value := getattr(payload, field)) == -1 else value, least, most
            )
            for field, (least, most, default) in _SETTINGS.items()
            if field in family.fields.split()
        }
        self.payload = payload = replace(payload, **settings)

        features = (Output("output_features", "int32"), (1 + 3 * payload.max_features,))
        runtime: list[tuple[Output, tuple[int, ...]]] = {
            "feature_histogram": [(Output("output_hist", "int32"), (256,))],
            "grider_fast": [features],
            "track_descriptor": [
                features,
                (Output("output_descriptors", "int32"), (payload.max_features, 8)),
            ],
            "track_klt": [
                (Output("output_points", "float32"), (payload.num_points, 2)),
                (Output("output_status", "int32"), (payload.num_points, 1)),
                (features[0]._replace(published=payload.detect_new_features == 1), features[1]),
            ],
        }[family.name]  # type: ignore[assignment]
        self.results = [(output, (self.batch, *shape)) for output, shape in runtime if output.published]
        first = runtime[0][0].element
        require(self.output_dtype in (None, first), f"output_dtype must be {first}, got {self.output_dtype}")
        require(
            len(payload.output_tensors) in (0, len(self.results), len(runtime)),
            f"output_tensors must describe {len(runtime)} tensors, got {len(payload.output_tensors)}",
        )
        for index, (desc, (output, shape)) in enumerate(
            zip(payload.output_tensors, self.results, strict=False)
        ):
            require(
                desc.dtype == DTYPE_CODES[output.element]
                and math.prod(desc.sizes) == math.prod(shape)
                and is_plain(desc, 4),
                f"output_tensors[{index}] must be contiguous {output.element}{format_shape(shape)}",
            )
        self.route([output for output, _ in runtime])

    def logical_shapes(self, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        dims = [shape for shape in map(known, shapes) if shape is not None]
        if len(dims) == len(shapes):
            self.layouts(dims)
        return [shape for _, shape in self.results]

    def layouts(self, shapes: Sequence[tuple[int, ...]]) -> list[Layout]:
        """Each input as rows, the batch folded into them."""
        payload, first = self.payload, shapes[0]
        rows = payload.input_tensors[0].sizes if payload.input_tensors else first
        columns = rows[-1] if rows else 0
        width = columns if payload.width == -1 else payload.width
        height = math.prod(rows[:-1]) // self.batch if payload.height == -1 else payload.height
        in_range("width", width, *_SIDES[self.family.name])
        in_range("height", height, *_SIDES[self.family.name])
        layouts = []
        for index, (name, element, shape) in enumerate(
            zip(self.input_names, self.elements, shapes, strict=True)
        ):
            frame = (height, width) if element == "uint8" else (payload.num_points, 2)
            folded = (self.batch * frame[0], frame[1])
            desc = EvTensorDesc(dtype=DTYPE_CODES[element], sizes=folded)
            with concerning(f"input_tensors[{index}]" if payload.input_tensors else name):
                if payload.input_tensors:
                    code, desc = desc.dtype, payload.input_tensors[index]
                    require(desc.dtype == code, f"dtype must be {code:d}, got {desc.dtype}")
                    require(desc.layout_kind == 0, f"layout_kind must be 0 (STRIDED), got {desc.layout_kind}")
                    require(
                        tuple(desc.sizes) == folded, f"sizes must be {list(folded)}, got {list(desc.sizes)}"
                    )
                else:
                    require(
                        shape in ((self.batch, *frame), folded, (math.prod(folded),)),
                        f"expected {format_shape((self.batch, *frame))} for a batch_size of {self.batch}, "
                        f"got {format_shape(shape)}",
                    )
                layouts.append(checked(desc))
                layouts[-1].require_inside(math.prod(shape) * dtype_named(element).itemsize)
        return layouts
