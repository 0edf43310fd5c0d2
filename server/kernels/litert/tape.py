"""A growing list of LiteRT operators, with the conversions that many lowerings need."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.signature import I32
from nnhal.hal.tensor import Quantization, Shape, TensorInfo
from nnhal.hal.tflite.calls import Call, call, constant, like
from nnhal.hal.tflite.table import PAIRINGS, Arguments, scales_of

_FLOAT32 = np.dtype(np.float32)


def is_quantized(value: Value) -> bool:
    return value.quantization is not None and value.type != I32


def real(shape: Shape | None) -> Value:
    return Value.of(TensorInfo(shape=shape, dtype=_FLOAT32))


def permuted(value: Value, order: Sequence[int]) -> Value:
    assert value.shape is not None
    return like(value, tuple(value.shape[axis] for axis in order))


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def put(self, name: str, inputs: Sequence[Value | None], output: Value, **options: Any) -> Value:
        self.calls.append(call(name, inputs, output, **options))
        return output

    def put_real(self, name: str, inputs: Sequence[Value], output: Value, **options: Any) -> None:
        """An operator of floats, whose result is then quantized if `output` is."""
        if is_quantized(output):
            self.put("QUANTIZE", [self.put(name, inputs, real(output.shape), **options)], output)
        else:
            self.put(name, inputs, output, **options)

    def map(self, name: str, x: Value, *others: Value | float) -> Value:
        """An elementwise operator whose result is shaped as `x` is."""
        inputs = [each if isinstance(each, Value) else constant(each, x.dtype) for each in others]
        return self.put(name, [x, *inputs], like(x, x.shape))

    def reshape(self, x: Value, output: Value) -> Value:
        return self.put("RESHAPE", [x, constant(output.dims)], output)

    def transpose(self, x: Value, order: Sequence[int], output: Value | None = None) -> Value:
        return self.put("TRANSPOSE", [x, constant(order)], output or permuted(x, order))

    def paired(self, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
        """The table's operator; or, where its quantized kernel will not do, its float one."""
        pairing = PAIRINGS[name]
        if pairing.holds(arguments, outputs[0]):
            self.calls.append(pairing.call_of(arguments, outputs))
            return
        require(
            name != "CAST" and any(map(is_quantized, tensors_in(arguments))), "LiteRT computes something else"
        )
        results = [real(each.shape) if is_quantized(each) else each for each in outputs]
        self.paired(name, self.dequantized(arguments), results)
        for result, output in zip(results, outputs, strict=True):
            if result is not output:
                self.put("QUANTIZE", [result], output)

    def dequantized(self, arguments: Arguments) -> Arguments:
        reals = {name: self._dequantize(each) for name, each in arguments.items()}
        if isinstance(bias := arguments.get("bias"), Value) and bias.type == I32:
            x, weights = arguments["x"], arguments.get("filter") or arguments["weights"]
            scales = constant(np.multiply(scales_of(x), scales_of(weights)), np.float32)
            reals["bias"] = (
                constant(bias.data * scales.array, np.float32)
                if bias.data is not None
                else self.map("MUL", self.put("CAST", [bias], real(bias.shape)), scales)
            )
        return reals

    def _dequantize(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._dequantize(each) for each in argument]
        if not isinstance(argument, Value) or not argument.quantization or argument.type == I32:
            return argument
        if argument.data is not None:
            return Value.constant(argument.quantization.dequantize(argument.data))
        return self.put("DEQUANTIZE", [argument], real(argument.shape))

    def widened(self, argument: Any) -> Any:
        """float32 in place of float16."""
        if isinstance(argument, list):
            return [self.widened(each) for each in argument]
        if not isinstance(argument, Value) or argument.dtype != np.float16:
            return argument
        if argument.data is not None:
            return constant(argument.data, np.float32)
        return self.put("CAST", [argument], real(argument.shape))

    def flipped(self, value: Value) -> Value:
        """The same real numbers in int8 for uint8, or in uint8 for int8."""
        twin = twin_of(value)
        if value.data is None:
            return self.put("QUANTIZE", [value], twin)
        twin.data = (value.data.view(np.uint8) ^ 0x80).view(twin.dtype)
        return twin


def twin_of(value: Value) -> Value:
    assert value.quantization
    dtype, shift = (np.dtype(np.int8), -128) if value.dtype == np.uint8 else (np.dtype(np.uint8), 128)
    quantization = Quantization(value.quantization.scale, np.add(value.quantization.zero_point, shift).item())
    return Value.of(TensorInfo(shape=value.shape, dtype=dtype, quantization=quantization))


def tensors_in(arguments: Arguments) -> list[Value]:
    return [each for each in (*arguments.values(), *arguments.get("tensors", ())) if isinstance(each, Value)]
