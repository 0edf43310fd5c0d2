"""The graph families of a CVU stage: their names, the payload fields that each reads, and where each runs."""

import dataclasses
import os
from dataclasses import dataclass
from typing import NamedTuple

from nnhal.hal.errors import invalid, require
from nnhal.hal.ev.descriptors import EvOpType, EvRunTarget
from nnhal.hal.ev.payload import CvuGraphFamily as Kind
from nnhal.hal.ev.payload import CvuSemanticKind as Semantic
from nnhal.hal.ev.payload import CvuStagePayload

_TILE = "tile_sizes encoding tile_align_bytes tessellate "
_SCALE = "q_scale q_zp has_q_scale has_q_zp "
_QUANT = _SCALE + "q_scale_array q_zp_array "
_DEQUANT = _QUANT + "dq_scale_array dq_zp_array "
_DENSE = "shape layout "
_PREPROC = (
    "shape width height input_img_type output_img_type scaling_type padding_type pad_value scaled_width "
    "scaled_height input_offset aspect_ratio normalize channel_mean channel_stddev unsigned_output "
    "preproc_single_output_handoff "
)
_IMAGE = "width height "
_FAST = _IMAGE + "max_features grid_x grid_y min_px_dist "
_KLT = "num_points win_half max_iters max_level detect_new_features fast_threshold "


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    kind: Kind
    graph_id: int
    fields: str  # those that it reads beyond what all families do
    aliases: str = ""
    semantic: Semantic = Semantic.TENSOR


FAMILIES = {
    family.name: family
    for family in (
        Family("preproc", Kind.PREPROC, 200, _PREPROC + _SCALE + _TILE, "preprocess", Semantic.IMAGE),
        Family("quantize", Kind.QUANT, 222, _DENSE + _QUANT, "quant", Semantic.QUANTIZED_TENSOR),
        Family("tessellate", Kind.TESS, 2, _DENSE + _TILE, "tess", Semantic.TESSELLATED_IMAGE),
        Family(
            "quanttess",
            Kind.QUANTTESS,
            226,
            _DENSE + _QUANT + _TILE,
            "quantizetessellate",
            Semantic.QUANTTESS_TENSOR,
        ),
        Family("casttess", Kind.CASTTESS, 224, _DENSE + _TILE, "casttessellate", Semantic.TESSELLATED_IMAGE),
        Family("detessellate", Kind.DETESS, 3, _DENSE + _TILE, "detess"),
        Family("dequantize", Kind.DEQUANT, 223, _DENSE + _DEQUANT, "dequant"),
        Family("detesscast", Kind.DETESSCAST, 225, _DENSE + _TILE + "opt_flags", "detessellatecast"),
        Family("detessdequant", Kind.DETESSDEQUANT, 227, _DENSE + _DEQUANT + _TILE),
        Family("cast", Kind.CAST, 221, _DENSE),
        Family("feature_histogram", Kind.VISUAL_FRONTEND, 235, _IMAGE),
        Family("grider_fast", Kind.VISUAL_FRONTEND, 236, _FAST + "threshold"),
        Family("track_descriptor", Kind.VISUAL_FRONTEND, 237, _FAST + "threshold descriptor_words"),
        Family("track_klt", Kind.VISUAL_FRONTEND, 238, _FAST + _KLT),
    )
}
_BY_ALIAS = {
    alias: family
    for family in FAMILIES.values()
    for alias in (family.name, family.name.replace("_", ""), *family.aliases.split())
}
_PARTICULAR_FIELDS = {name for family in FAMILIES.values() for name in family.fields.split()}
_POST_KINDS = (Kind.DETESS, Kind.DEQUANT, Kind.DETESSCAST, Kind.DETESSDEQUANT)


def family_of_op(op_type: EvOpType) -> Family:
    return _BY_ALIAS[op_type.name.lower()]


def identify(payload: CvuStagePayload, implied: Family | None) -> Family:
    """The one family that the operation and the payload's names, kind and id all allow."""
    claims = {"the operation": [implied]} if implied else {}
    if (name := payload.graph_family.lower()) == "visual_frontend":
        claims["graph_family"] = [each for each in FAMILIES.values() if each.kind == Kind.VISUAL_FRONTEND]
    elif name:
        require(name in _BY_ALIAS, f"graph_family must be one of {', '.join(FAMILIES)}, got {name!r}")
        claims["graph_family"] = [_BY_ALIAS[name]]
    if payload.graph_family_kind:
        claims["graph_family_kind"] = [
            each for each in FAMILIES.values() if each.kind == payload.graph_family_kind
        ]
    candidates = list(FAMILIES.values())
    if claims and all(family.kind == Kind.VISUAL_FRONTEND for claim in claims.values() for family in claim):
        if named := _BY_ALIAS.get(payload.graph_name.lower()):
            claims["graph_name"] = [named]
        if payload.graph_id > 0:
            claims["graph_id"] = [each for each in candidates if each.graph_id == payload.graph_id]
    for field, allowed in claims.items():
        if not set(allowed) & set(candidates):
            names = " or ".join(family.name for family in candidates)
            raise invalid(f"{field} {getattr(payload, field)!r} does not stand for {names}")
        candidates = [family for family in candidates if family in allowed]
    require(len(candidates) == 1, "graph_family is required")
    return candidates[0]


def refuse_unread_fields(payload: CvuStagePayload, family: Family) -> None:
    unread = _PARTICULAR_FIELDS.difference(family.fields.split())
    for field in dataclasses.fields(payload):
        value = getattr(payload, field.name)
        if field.name in unread and value and value != field.default:
            raise invalid(f"{field.name} has no meaning for {family.name}")


class RunTargetOptions(NamedTuple):
    """What a server asks of the stages that leave their run target on AUTO."""

    pre: str = ""
    post: str = ""
    general: str = ""

    @staticmethod
    def from_environment() -> "RunTargetOptions":
        pre, post, general = (os.getenv(f"NNHAL_EV_{which}RUN_TARGET", "") for which in ("PRE_", "POST_", ""))
        return RunTargetOptions(pre, post, os.getenv("SIMA_PROCESSCVU_RUN_TARGET") or general)


class Resolution(NamedTuple):
    run_target: EvRunTarget
    reason: str

    @property
    def backend(self) -> str:
        return "A65" if self.run_target == EvRunTarget.A65 else "EVXX"

    def __str__(self) -> str:
        return f"{self.run_target.name} ({self.backend}): {self.reason}"


def parse_run_target(text: str) -> EvRunTarget:
    if text.upper() in ("A65", "APU", "CPU", "SIMA_EV_RUN_A65"):
        return EvRunTarget.A65
    if text.upper() in ("EV74", "EV", "EVXX", "CVU", "SIMA_EV_RUN_EV74"):
        return EvRunTarget.EV74
    return EvRunTarget.AUTO


def resolve_run_target(
    family: Family, payload: CvuStagePayload, options: RunTargetOptions, *, is_abi_operation: bool = False
) -> Resolution:
    """A stage keeps tessellate and detessellate off the A65; the ABI's own operations all run on both."""
    name = payload.stage_name.lower()
    is_post = family.kind in _POST_KINDS or (
        family.kind == Kind.CAST and ("post" in name or "output" in name)
    )
    requests = {
        "payload_stage": payload.requested_run_target,
        "processcvu_post" if is_post else "processcvu_pre": options.post if is_post else options.pre,
        "legacy_or_env": options.general,
    }
    source = next((source for source, text in requests.items() if parse_run_target(text)), "legacy_or_env")
    ev_only = family.kind in (Kind.PREPROC, Kind.TESS, Kind.DETESS, Kind.VISUAL_FRONTEND)
    if target := parse_run_target(requests[source]):
        require(
            target == EvRunTarget.EV74 or is_abi_operation or not ev_only,
            f"requested_run_target is A65 (from {source}), but {family.name} runs only on EV74",
        )
        reason = f"requested_{target.name.lower()}_supported"
    elif family.kind == Kind.VISUAL_FRONTEND:
        target, reason = EvRunTarget.EV74, "native_visual_ev74_only"
    elif ev_only:
        reason = "generic_ev_default_policy"
    elif is_post:
        target, reason = EvRunTarget.A65, "a65_preferred_auto_post"
    else:
        target, reason = EvRunTarget.EV74, "ev74_preferred_dual_backend"
    return Resolution(target, f"{reason}:{source}")
