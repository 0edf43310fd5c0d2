"""A model that is ready to run, shared by every handle to it. Its processes let go of it when it goes."""

from nnhal.hal.errors import invalid
from nnhal.hal.tensor import known
from nnhal.server.device.models.shape_profile import ShapeProfile
from nnhal.server.device.pool.resident import ResidentModel
from nnhal.server.device.statistics import ModelStatistics
from nnhal.server.engine.messages import Shapes

_MOST_PROFILES = 1024


class LoadedModel:
    def __init__(self, resident: ResidentModel, statistics: ModelStatistics) -> None:
        self.resident = resident
        self.info = resident.info
        self.digest = resident.image.digest
        self.statistics = statistics
        self.nbytes = resident.image.size + resident.loaded_bytes
        self._profiles: dict[Shapes, ShapeProfile] = {}
        self._own_shapes = tuple(known(tensor.shape) for tensor in self.info.inputs)

    def profile(self, shapes: Shapes) -> ShapeProfile:
        if (profile := self._profiles.get(shapes)) is None:
            if len(self._profiles) >= _MOST_PROFILES:
                del self._profiles[next(iter(self._profiles))]
            limit = self.resident.options.max_tensor_bytes
            profile = self._profiles[shapes] = ShapeProfile(self.info, shapes, limit)
        return profile

    def own_profile(self) -> ShapeProfile:
        """That of a model whose input shapes are all fixed."""
        if None in self._own_shapes:
            tensor = self.info.inputs[self._own_shapes.index(None)]
            raise invalid(f"input {tensor.name!r} is {tensor}, so the inputs' shapes must be given")
        return self.profile(self._own_shapes)
