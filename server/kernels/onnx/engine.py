"""The ONNX Runtime engine. It rewrites each model so that the runtime has no path to open."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.onnx.reader import SMALLEST_WEIGHT, external_data, interface, parts, read_onnx
from nnhal.hal.ops.onnx import split_inputs
from nnhal.hal.tensor import Array, TensorInfo, fits
from nnhal.server.kernels.contract import CompileOptions, Engine, Segment, Trait
from nnhal.server.kernels.onnx.annotations import forget_inner_extents
from nnhal.server.kernels.onnx.session import OnnxSegment, Port
from nnhal.server.kernels.onnx.sizes import InnerSizes, tensor_bytes

_LOOPS = {"Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}
_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"),
    *("Sampling", "BiasDropout", "BitmaskDropout", "BitmaskBiasDropout"),
}


class OnnxEngine(Engine):
    def __init__(self, options: CompileOptions) -> None:
        self._options = options
        # Only loading a model shows whether the runtime takes it, and `compile` need not repeat that.
        self._loaded: weakref.WeakKeyDictionary[Node, OnnxSegment] = weakref.WeakKeyDictionary()

    def refusal(self, node: Node) -> str | None:
        try:
            segment = _segment(node, self._options)
            segment.preload()
        except HalError as error:
            if error.status is ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT:
                raise
            return error.message
        self._loaded[node] = segment
        return None

    def traits(self, node: Node) -> Trait:
        return self._loaded[node].traits

    def compile(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Segment:
        """It takes one operation at a time."""
        [node] = nodes
        segment = self._loaded.pop(node)
        pairs = list(zip(split_inputs(node)[0], segment.inputs, strict=True))
        positions = {value: position for position, value in enumerate(inputs)}
        segment.constants = {port.name: value.data for value, port in pairs if value.data is not None}
        segment.inputs = [port._replace(position=positions[x]) for x, port in pairs if x.data is None]
        ports = dict(zip(node.outputs, segment.outputs, strict=True))
        segment.outputs = [ports[value] for value in outputs]
        return segment


def _segment(node: Node, options: CompileOptions) -> OnnxSegment:
    arguments, [file, *externals] = split_inputs(node)
    model, weights = read_onnx(file.array.data)
    inputs, outputs = interface(model.graph)
    files = _Files(dict(zip(node.payload.external_files, (x.array for x in externals), strict=True)))

    large: dict[int, Array] = {}
    for index, tensor in enumerate(model.graph.initializer):
        data = files.take(tensor)
        if data is None and index in weights:
            data = np.frombuffer(weights[index], np.uint8)
        if data is not None and data.size >= SMALLEST_WEIGHT:
            large[index] = data
        elif data is not None:
            tensor.raw_data = data.tobytes()
    count, traits = 0, Trait.NONE
    for part in parts(model):
        if isinstance(part, onnx.NodeProto):
            require(part.op_type != "EPContext", "an EPContext node loads native code, which is not allowed")
            count += 1
            traits |= _traits(part)
        elif (data := files.take(part)) is not None:
            part.raw_data = data.tobytes()
    require(count <= options.max_operations, f"it has {count:,} nodes, over {options.max_operations:,}")
    forget_inner_extents(model)

    # Nothing names a file now. Large weights go back out, under names that only the session knows.
    for index, data in large.items():
        tensor = model.graph.initializer[index]
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.ClearField("raw_data")
        tensor.external_data.add(key="location", value=f"nnhal-weight-{index}")
        tensor.external_data.add(key="length", value=str(data.size))
    return OnnxSegment(
        model=model.SerializeToString(),
        weights={f"nnhal-weight-{index}": data for index, data in large.items()},
        inputs=_ports("input", inputs, arguments),
        outputs=_ports("output", outputs, node.outputs),
        traits=traits,
        sizes=InnerSizes(model, [info.name for info in inputs], options.max_tensor_bytes),
        options=options,
    )


def _traits(node: onnx.NodeProto) -> Trait:
    may_train = node.op_type == "Dropout" and any(node.input[2:])  # its third input is training_mode
    random = Trait.RANDOM if node.op_type in _RANDOM or may_train else Trait.NONE
    return random | (Trait.NATIVE_LOOPS if node.op_type in _LOOPS else Trait.NONE)


def _ports(side: str, infos: Sequence[TensorInfo], values: Sequence[Value]) -> list[Port]:
    require(len(infos) == len(values), f"the graph has {len(infos)} {side}s, the operation {len(values)}")
    for info, value in zip(infos, values, strict=True):
        agrees = info.dtype == value.dtype and fits(info.shape, value.shape)
        require(agrees, f"{side} {info.name!r} is {info} in the graph and {value.info} in the operation")
    return [
        Port(info.name, value.dtype, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for info, value in zip(infos, values, strict=True)
    ]


class _Files:
    """The external files that came with the model."""

    def __init__(self, files: Mapping[str, Array]) -> None:
        self._files = files
        # Tensors may overlap, and each is copied.
        self._allowance = 4 * sum({id(file): file.size for file in files.values()}.values())

    def take(self, tensor: onnx.TensorProto) -> Array | None:
        """An external tensor's bytes. The tensor is left with no reference to them."""
        entries = external_data(tensor)
        if entries is None:
            if tensor.external_data:
                tensor.ClearField("external_data")
            return None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        subject = f"tensor {tensor.name!r} in {entries['location']!r}"
        require(entries["location"] in self._files, f"{subject}: that file was not sent with the model")
        file = self._files[entries["location"]]
        try:
            start = int(entries.get("offset", 0))
            length = (
                int(entries["length"]) if "length" in entries else tensor_bytes(tensor.data_type, tensor.dims)
            )
        except (ValueError, KeyError):
            raise invalid(f"{subject}: its offset, length or type makes no sense") from None
        require(
            0 <= start <= start + length <= file.size,
            f"{subject}: {length} bytes at {start} do not lie within the file's {file.size}",
        )
        self._allowance -= length
        require(self._allowance >= 0, "overlapping tensors add up to over four times their external files")
        return file[start : start + length]
