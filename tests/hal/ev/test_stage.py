import dataclasses

import numpy as np
import pytest

from nnhal.hal import ErrorStatus, HalError, serde
from nnhal.hal.ev import CvuStagePayload, EvLayoutKind, EvTensorDesc
from nnhal.hal.ev.families import FAMILIES, RunTargetOptions, identify, resolve_run_target
from nnhal.hal.graph.single_op import single_op_model
from nnhal.protos.v1 import cvu_pb2

X = np.zeros((2, 3, 2), np.float32)
QUANTTESS = {"graph_family": "quanttess", "q_scale": 1, "q_zp": 0, "tile_sizes": (2, 2, 2)}


def resolved(family, options=(), **fields):
    return str(resolve_run_target(FAMILIES[family], CvuStagePayload(**fields), RunTargetOptions(*options)))


def test_an_empty_message_means_the_same_as_an_empty_payload():
    decoded = serde.from_proto(CvuStagePayload, cvu_pb2.CvuStagePayload())
    for field in dataclasses.fields(decoded):
        assert getattr(decoded, field.name) == ([] if field.default == () else field.default)


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        ("quantize quanttess casttess cast", "EV74 (EVXX): ev74_preferred_dual_backend"),
        ("dequantize detesscast detessdequant", "A65 (A65): a65_preferred_auto_post"),
        ("feature_histogram grider_fast track_descriptor track_klt", "EV74 (EVXX): native_visual_ev74_only"),
        ("preproc tessellate detessellate", "AUTO (EVXX): generic_ev_default_policy"),
    ],
)
def test_auto(families, expected):
    for family in families.split():
        assert resolved(family, requested_run_target="whatever") == f"{expected}:legacy_or_env"


def test_the_first_request_wins():
    options = ("apu", "cvu", "A65")
    assert (
        resolved("cast", options, requested_run_target="Ev")
        == "EV74 (EVXX): requested_ev74_supported:payload_stage"
    )
    assert resolved("cast", options) == "A65 (A65): requested_a65_supported:processcvu_pre"
    assert (
        resolved("cast", options, stage_name="Output0")
        == "EV74 (EVXX): requested_ev74_supported:processcvu_post"
    )
    assert resolved("cast", ("", "EV74", "A65")) == "A65 (A65): requested_a65_supported:legacy_or_env"
    assert resolved("cast", stage_name="post") == "A65 (A65): a65_preferred_auto_post:legacy_or_env"
    with pytest.raises(HalError, match="tessellate runs only on EV74"):
        resolved("tessellate", options)


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({"graph_family": "PreProcess", "graph_id": 7}, "preproc"),
        ({"graph_family": "quantizetessellate", "graph_family_kind": 4, "graph_name": "any"}, "quanttess"),
        ({"graph_family_kind": 9}, "detessdequant"),
        ({"graph_family": "trackklt", "graph_id": 238}, "track_klt"),
        ({"graph_family_kind": 11, "graph_id": 236}, "grider_fast"),
        ({"graph_family": "visual_frontend", "graph_name": "track_descriptor"}, "track_descriptor"),
    ],
)
def test_families_go_by_many_names(fields, family):
    assert identify(CvuStagePayload(**fields), None).name == family


def test_a_payload_as_the_vendor_fills_it_is_accepted():
    model, _ = single_op_model(
        "cvu.stage",
        [X],
        **QUANTTESS,
        graph_family_kind=4,
        graph_id=226,
        canonical_contract=True,
        debug=1,
        num_in_tensor=1,
        byte_align=1,
        input_stride=1,
        output_stride=1,
        normalize=0,
        tessellate=1,
        has_q_scale=True,
        has_q_zp=True,
        input_dtype="EVXX_FLOAT32",
        out_dtype="INT8",
        run_target="EV74",
        resolved_exec_backend="EVXX",
        default_input_name="input_tensor",
        default_output_names=["tiles"],
        primary_output_name="tiles",
        primary_output_transport_kind=2,
        primary_output_semantic_kind=4,
        runtime_output_logical_index_array=[0],
        runtime_output_output_slot_array=[0],
        runtime_output_physical_index_array=[0],
        runtime_output_dtype_array=["INT8"],
        runtime_output_transport_kind_array=[2],
        runtime_output_semantic_kind_array=[4],
    )
    assert model.interface.output_names == ["tiles"]


def test_routing_orders_and_names_the_results():
    model, _ = single_op_model(
        "ev.cast",
        [X, X, X],
        default_output_names=["a", "b", "c"],
        runtime_output_logical_index_array=[2, 0, 1],
        runtime_output_output_slot_array=[0, 7, 3],
    )
    assert model.interface.output_names == ["c", "b", "a"]


@pytest.mark.parametrize(
    "fields",
    [
        {"graph_family": "sharpen"},
        {"graph_family": ""},
        {"graph_family_kind": 3},
        {"debug": 3},
        {"round_off": 4},
        {"num_in_tensor": 2},
        {"input_dtype": "INT8"},
        {"output_dtype": "FP64"},
        {"out_dtype": "INT16", "output_dtype": "INT8"},
        {"opt_flags": 64},
        {"threshold": 30},
        {"channel_mean": (1, 2, 3)},
        {"dq_scale_array": (1,)},
        {"command": b"x"},
        {"q_scale": None},
        {"q_scale": 0},
        {"q_scale": 1e39},
        {"q_scale": np.nan},
        {"q_zp": 0, "has_q_zp": False},
        {"q_scale_array": (1, 2)},
        {"encoding": "ROWS"},
        {"layout": "HW3"},
        {"tile_sizes": ()},
        {"byte_align": 1, "tile_align_bytes": 32},
        {"input_tensors": [EvTensorDesc(dtype=3, sizes=(12,), layout_kind=EvLayoutKind.OPAQUE)]},
        {"output_tensors": [EvTensorDesc(sizes=(2, 3, 2))]},
        {"default_output_names": [""]},
        {"default_output_names": ["a", "b"]},
        {"primary_output_name": "other"},
        {"primary_output_transport_kind": 1},
        {"primary_output_semantic_kind": 1},
        {"runtime_output_logical_index_array": [1]},
        {"runtime_output_output_slot_array": [-1]},
        {"runtime_output_physical_index_array": [0, 1]},
        {"runtime_output_dtype_array": [""]},
        {"runtime_output_transport_kind_array": [1]},
        {"runtime_output_semantic_kind_array": [6]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(HalError, match=next(iter(fields))) as refusal:
        single_op_model("cvu.stage", [X], **QUANTTESS | fields)
    assert refusal.value.status == ErrorStatus.INVALID_ARGUMENT


def test_other_refusals():
    with pytest.raises(HalError, match="1 to 32, got 33"):
        single_op_model("ev.cast", [X] * 33)
    with pytest.raises(HalError, match="dq_zp_array and q_zp_array disagree"):
        single_op_model("ev.dequantize", [np.int8([1])], q_scale=1, dq_zp_array=[1], q_zp_array=[2])
    with pytest.raises(HalError, match="dtype of input 0 must be float32"):
        single_op_model("ev.quantize", [np.zeros(3)], q_scale=1, q_zp=0)
