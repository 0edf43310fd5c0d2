"""Reading the reply frames that bursts and direct channels share."""

import math
from collections.abc import Sequence

import numpy as np

from nnhal.client._channels.region import SharedTensors
from nnhal.client._encoding.tensors import parse_outputs
from nnhal.hal import HalError, TensorInfo
from nnhal.hal.errors import NotFoundError
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array
from nnhal.hal.wire.short_form import split_shapes
from nnhal.protos.status import from_status
from nnhal.protos.v1 import burst_pb2 as pb


def parse_reply(data: Bytes) -> tuple[pb.BurstReplyFrame, list[Bytes]]:
    frame, outputs = parse_outputs(pb.BurstReplyFrame, data)
    if frame.HasField("failure"):
        raise from_status(frame.failure)
    return frame, outputs


def error_of(reply: pb.BurstReply) -> HalError:
    error = from_status(reply.error)
    return NotFoundError(error.status, error.message) if reply.not_found else error


def placed_outputs(
    frame: pb.BurstReplyFrame, shared: SharedTensors | None, infos: Sequence[TensorInfo]
) -> list[Array]:
    """Copies, since their block goes to the next call."""
    assert shared
    arrays, offset = [], shared.output_place[0]
    for shape, info in zip(split_shapes(frame.output_shapes.ranks_and_extents[:]), infos, strict=True):
        arrays.append(np.ndarray(shape, info.dtype, shared.region.bytes, offset).copy())
        offset += math.prod(shape) * info.dtype.itemsize
    return arrays
