"""The named models as KServe finds them: by name and version, with each kind of request checked once."""

from collections.abc import Sequence

from nnhal.hal import ErrorStatus, PrepareModelConfig, Priority
from nnhal.hal.errors import NotFoundError, require
from nnhal.hal.model import Bytes
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.server.device.caller import Caller
from nnhal.server.device.device import Device
from nnhal.server.device.prepared_model import PreparedModel
from nnhal.server.rpc.kserve.request import KServeRequest, priority_of
from nnhal.server.rpc.kserve.shared_memory import Regions

_MOST_REQUESTS = 1024
_LONGEST_REQUEST = 4096


class Catalog:
    regions: Regions  # set once the port is bound

    def __init__(self, device: Device) -> None:
        self.device = device
        self.versions: dict[str, str] = {}
        self._checked: dict[tuple[Caller, bytes], KServeRequest] = {}

    def open(
        self, caller: Caller, name: str, version: str, priority: Priority = Priority.MEDIUM
    ) -> PreparedModel:
        model = self.device.open_model(caller, name, PrepareModelConfig(priority=priority))
        if version not in ("", served := self.versions[name]):
            message = f"model {name!r} is served in version {served}, not {version[:80]!r}"
            raise NotFoundError(ErrorStatus.INVALID_ARGUMENT, message)
        return model

    def take_apart(
        self, request: pb.ModelInferRequest, data: list[Bytes], caller: Caller
    ) -> tuple[KServeRequest, Sequence[Bytes]]:
        """Strips the request of its id and data. What is left is checked only the first time it is seen."""
        if data:
            request.ClearField("raw_input_contents")
        elif any(tensor.HasField("contents") for tensor in request.inputs):
            typed = self._check(request, caller)
            return typed, typed.typed_data(request)
        request.ClearField("id")
        rest = request.SerializeToString()
        if (checked := self._checked.get((caller, rest))) is None:
            checked = self._check(request, caller)
            require(
                not any(tensor.contents.ListFields() for tensor in request.inputs),
                "a request takes either raw_input_contents or its inputs' contents, not both",
            )
            if len(rest) <= _LONGEST_REQUEST:
                if len(self._checked) >= _MOST_REQUESTS:
                    self._checked.clear()
                self._checked[caller, rest] = checked
        return checked, checked.typed_data(request) if not data and checked.has_inline_inputs else data

    def _check(self, request: pb.ModelInferRequest, caller: Caller) -> KServeRequest:
        model = self.open(caller, request.model_name, request.model_version, priority_of(request))
        return KServeRequest(request, model, self.versions[request.model_name], self.regions)
