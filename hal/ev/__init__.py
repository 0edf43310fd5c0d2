"""The EV tensor ABI and the CVU stage: descriptors, layouts and payloads. The kernels are the server's."""

from nnhal.hal.ev.descriptors import (
    EvAxis,
    EvCommand,
    EvDenseFormat,
    EvDType,
    EvHeader,
    EvLayoutKind,
    EvOpType,
    EvRunTarget,
    EvTensorDesc,
    EvTiledFlags,
)
from nnhal.hal.ev.frontend import FrameMapping, Preprocess
from nnhal.hal.ev.payload import (
    CvuGraphFamily,
    CvuRounding,
    CvuSemanticKind,
    CvuStagePayload,
    CvuTransportKind,
)

__all__ = [
    "CvuGraphFamily",
    "CvuRounding",
    "CvuSemanticKind",
    "CvuStagePayload",
    "CvuTransportKind",
    "EvAxis",
    "EvCommand",
    "EvDType",
    "EvDenseFormat",
    "EvHeader",
    "EvLayoutKind",
    "EvOpType",
    "EvRunTarget",
    "EvTensorDesc",
    "EvTiledFlags",
    "FrameMapping",
    "Preprocess",
]
