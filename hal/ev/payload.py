"""The attributes of every EV and CVU operation. protos/v1/cvu.proto describes each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from nnhal.hal.ev.descriptors import EvTensorDesc


class CvuGraphFamily(IntEnum):
    UNKNOWN = 0
    PREPROC = 1
    QUANT = 2
    TESS = 3
    QUANTTESS = 4
    CASTTESS = 5
    DETESS = 6
    DEQUANT = 7
    DETESSCAST = 8
    DETESSDEQUANT = 9
    CAST = 10
    VISUAL_FRONTEND = 11


class CvuTransportKind(IntEnum):
    UNKNOWN = 0
    DENSE = 1
    PACKED = 2


class CvuSemanticKind(IntEnum):
    UNKNOWN = 0
    IMAGE = 1
    TESSELLATED_IMAGE = 2
    QUANTIZED_TENSOR = 3
    QUANTTESS_TENSOR = 4
    TENSOR = 5


class CvuRounding(IntEnum):
    TOWARD_ZERO = 0
    NEAREST_EVEN = 1
    UP = 2
    DOWN = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class CvuStagePayload:
    graph_family: str = ""
    graph_family_kind: CvuGraphFamily = CvuGraphFamily.UNKNOWN
    graph_name: str = ""
    graph_id: int = 0
    stage_name: str = ""
    canonical_contract: bool = False
    debug: int = 0

    requested_run_target: str = ""
    run_target: str = ""
    resolved_exec_backend: str = ""
    run_target_resolution_reason: str = ""

    input_tensors: Sequence[EvTensorDesc] = ()
    output_tensors: Sequence[EvTensorDesc] = ()
    num_in_tensor: int = 0
    input_dtype: str = ""
    output_dtype: str = ""
    out_dtype: str = ""
    batch_size: int = 0
    byte_align: int = 0
    opt_flags: int = 0

    # What stands in for descriptors.
    shape: Sequence[int] = ()
    layout: str = ""
    tile_sizes: Sequence[int] = ()
    encoding: str = ""
    tile_align_bytes: int = 0
    command: bytes = b""

    round_off: int = CvuRounding.TOWARD_ZERO
    q_scale: float | None = None
    q_zp: int | None = None
    has_q_scale: bool | None = None
    has_q_zp: bool | None = None
    q_scale_array: Sequence[float] = ()
    q_zp_array: Sequence[int] = ()
    dq_scale_array: Sequence[float] = ()
    dq_zp_array: Sequence[int] = ()

    default_input_name: str = ""
    default_output_names: Sequence[str] = ()
    primary_output_name: str = ""
    primary_output_transport_kind: CvuTransportKind = CvuTransportKind.UNKNOWN
    primary_output_semantic_kind: CvuSemanticKind = CvuSemanticKind.UNKNOWN
    runtime_output_logical_index_array: Sequence[int] = ()
    runtime_output_output_slot_array: Sequence[int] = ()
    runtime_output_physical_index_array: Sequence[int] = ()
    runtime_output_dtype_array: Sequence[str] = ()
    runtime_output_transport_kind_array: Sequence[int] = ()
    runtime_output_semantic_kind_array: Sequence[int] = ()

    input_img_type: str = ""
    output_img_type: str = ""
    scaling_type: str = ""
    padding_type: str = ""
    pad_value: int = 0
    scaled_width: int = 0
    scaled_height: int = 0
    input_offset: int = 0
    input_stride: int = 0
    output_stride: int = 0
    aspect_ratio: int = -1
    normalize: int = -1
    tessellate: int = -1
    channel_mean: Sequence[float] = ()
    channel_stddev: Sequence[float] = ()
    preproc_single_output_handoff: bool | None = None
    unsigned_output: bool = False

    width: int = -1
    height: int = -1
    threshold: int = -1
    max_features: int = -1
    grid_x: int = -1
    grid_y: int = -1
    min_px_dist: int = -1
    descriptor_words: int = -1
    num_points: int = -1
    win_half: int = -1
    max_iters: int = -1
    max_level: int = -1
    detect_new_features: int = -1
    fast_threshold: int = -1
