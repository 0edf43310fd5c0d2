"""LiteRT operators with operands and options drawn at random, most of them wrong."""

import numpy as np

from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.tensor import Quantization, TensorInfo
from nnhal.hal.tflite.builtins import DTYPES, spread
from nnhal.hal.tflite.calls import TENSOR_TYPES, Call, like, option_value
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run

LIKELY = ("float32", "float32", "float32", "int32", "int32", "int8", "uint8")


def random_dtype(random, allowed):
    likely = [name for name in LIKELY if name in allowed]
    return random.choice(likely if likely and random.random() < 0.7 else sorted(allowed - {"bfloat16"}))


def random_data(random, dtype, shape):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        wild = [limits.min, limits.max, max(limits.min, -1), max(limits.min, -9000), min(limits.max, 9**7)]
    else:
        wild = [np.nan, np.inf, -np.inf, -1, 0.5]
    pool = random.choice(
        [[0], [1], [2], [0, 1], [0, 1, 2, 3], [1, 2], [0, 1, 2, *wild], [random.choice(wild)]]
    )
    return np.array(random.choices(pool, k=int(np.prod(shape))), dtype).reshape(shape)


def random_quantization(random, dtype):
    if dtype.kind not in "iu" or dtype.itemsize > 2 or random.random() < 0.2:
        return None
    scale = random.choice([0.5, 0.5, 0.5, 0.5, 1 / 256, 1 / 128, 1 / 32768, 3, 1e-30, 1e-7, 1e7, 1e30])
    return Quantization(
        float(np.float32(scale)), random.choice([0, 0, 0, 3, -128 if dtype.kind == "i" else 128])
    )


def random_option(random, builtin, name):
    kind = builtin.options[name].kind
    if kind == "?" or name in ("padding", "mode"):
        return random.random() < 0.5
    if kind == "b":
        return random.choice([0, 0, 0, 0, 1, 2, 3, 4, 5])
    wild = [-1, -2, 30000, 2**31 - 1, -(2**31)] + [np.nan, 1e-30, 0.5] * ("f" in kind)
    likely = [0, 0, 0, 1] if "mask" in name or "axis" in name or "dim" in name else [1, 1, 1, 2]
    numbers = [random.choice(likely if random.random() < 0.85 else [0, 3, *wild]) for _ in range(2)]
    return option_value(builtin, name, numbers[: random.randrange(3) if kind[0] == "[" else 1])


def random_call(random, builtin):
    """Operands draw on one shape and one dtype, so that they often agree."""
    extents = random.choice([[1], [2], [2], [1, 2], [1, 2, 3, 4], [0, 1, 2], [1, 2, 9]])
    base = tuple(random.choices(extents, k=random.choice([0, 1, 1, 2, 2, 3, 3, 4, 4])))
    base += (random.choice([1, 2]),) * random.choice([0] * 9 + [1, 2, 3, 4])
    shared = random_dtype(random, builtin.dtypes)
    quantizations = {}

    def operand(pattern, is_input):
        allowed = DTYPES.get(pattern.letter, {shared})
        dtype = np.dtype(
            shared if shared in allowed and random.random() < 0.7 else random_dtype(random, allowed)
        )
        if dtype not in quantizations or random.random() < 0.3:
            quantizations[dtype] = random_quantization(random, dtype)
        small = (len(base), 2, 1, *extents)
        if pattern.rank is not None:
            shape = (base + tuple(random.choices(extents, k=5)))[: pattern.rank]
            if pattern.letter in "in" or random.random() < 0.2:
                shape = (random.choice(small[: random.choice([1, 9])]), 2, 1, 1, 1)[: pattern.rank]
        elif random.random() < (0.2 if pattern.letter in "in" else 0.7):
            shape = base
        else:
            shape = random.choice(
                [(), (1,), base[1:], base[:1], tuple(random.choices(small, k=random.randrange(4)))]
            )
        info = TensorInfo(shape=shape if is_input else None, dtype=dtype, quantization=quantizations[dtype])
        return Value.of(info, random_data(random, dtype, shape) if is_input else None)

    def operands(patterns, is_input):
        patterns = spread(patterns, len(patterns) + (patterns[-1].mark == "*") * random.randrange(3))
        return [
            None if is_input and x.mark == "?" and random.random() < 0.5 else operand(x, is_input)
            for x in patterns
        ]

    inputs, outputs = operands(builtin.inputs, True), operands(builtin.outputs, False)
    options = {name: random_option(random, builtin, name) for name in builtin.options}
    implied = {"values_count": len(inputs), "num": len(outputs), "num_splits": len(outputs)}
    implied |= dict.fromkeys(
        ("output_type", "out_type", "idx_out_type"), TENSOR_TYPES[outputs[-1].dtype.name]
    )
    options |= {name: value for name, value in implied.items() if name in options and random.random() < 0.9}
    outputs += [like(inputs[position], inputs[position].shape) for position in builtin.states]
    return Call(builtin, inputs, outputs, options)


def run_call(call, at_run_time=()):
    """Runs it as a model of one generic operation. The inputs at the given positions are not constants."""
    inputs = [
        like(x, x.shape) if x and position in at_run_time else x for position, x in enumerate(call.inputs)
    ]
    outputs = [like(value, value.shape) for value in call.outputs]
    node = Call(call.builtin, inputs, outputs, call.options, call.intermediates).as_generic()
    fed = [position for position in at_run_time if inputs[position]]
    graph = Graph(nodes=[node], inputs=[inputs[position] for position in fed], outputs=outputs)
    instance = compile_model(to_model(graph), CompileOptions(max_tensor_bytes=2**26)).instantiate()
    return instance([call[position].data for position in fed], Run())
