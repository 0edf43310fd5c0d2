"""Whether the operator reference assigns an operation to LiteRT."""

from nnhal.hal.ops.signature import is_attribute
from nnhal.server.kernels.litert.coverage import LOWERED


def scalar(node, name):
    return node[name].array.item()


def given(node, name):
    return name in node.binding.positions and not node[name].omitted


def suits_lstm(node, side=""):
    units, size = node[f"{side}recurrent_to_output"].shape
    return scalar(node, "activation") not in (0, 6) and size <= units


def suits_bidirectional_rnn(node):
    linked = given(node, "aux_input")
    return (
        scalar(node, "activation") != 6
        and linked == given(node, "fw_aux_weights")
        and not (linked and scalar(node, "time_major") and node["aux_input"].shape != node["x"].shape)
    )


def suits_bidirectional_lstm(node):
    return (
        suits_lstm(node, "fw_")
        and node["fw_recurrent_to_output"].shape == node["bw_recurrent_to_output"].shape
        and not given(node, "fw_forget_norm")
        and given(node, "aux_input") == given(node, "fw_aux_to_forget")
    )


def suits_quantized_lstm(node):
    units, size = node["recurrent_to_output"].shape
    clips = given(node, "projection") and given(node, "projection_clip") and scalar(node, "projection_clip")
    return (
        node["input_to_forget"].data is not None
        and (size == units if given(node, "cell_to_output") else size <= units)
        and not (clips and node["output_state"].quantization.zero_point)
    )


# The condition of each operator that has one.
MEETS = {
    **dict.fromkeys(["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"], lambda node: scalar(node, "activation") != 6),
    **dict.fromkeys(["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"], suits_lstm),
    "BIDIRECTIONAL_SEQUENCE_RNN": suits_bidirectional_rnn,
    "BIDIRECTIONAL_SEQUENCE_LSTM": suits_bidirectional_lstm,
    "QUANTIZED_LSTM": suits_quantized_lstm,
    "CAST": lambda node: (node["x"].dtype, node.outputs[0].dtype) != ("int32", "uint8"),
    "SOFTMAX": lambda node: scalar(node, "beta") > 0,
    "LSH_PROJECTION": lambda node: scalar(node, "kind") != 1,
}


def is_assigned(node):
    coverage = LOWERED.get(node.operator.name)
    if coverage is None or node.inputs[0].type in coverage.except_types:
        return False
    for parameter, value in zip(node.binding.inputs, node.inputs, strict=True):
        named_int32 = parameter.type == "TENSOR_INT32" and parameter.name != "indices"
        if (
            (is_attribute(value) or named_int32 or parameter.omittable)
            and value.data is None
            and not value.omitted
        ):
            return False
    # The suite leaves a shape open only where it turns out empty, or follows from run-time parameters.
    shapes = [value.shape for value in node.inputs if not value.omitted]
    if any(shape is None or None in shape for shape in shapes):
        return False
    if any(len(value.shape or ()) > 6 for value in (*node.inputs, *node.outputs)):
        return False
    return not coverage.condition or MEETS[node.operator.name](node)
