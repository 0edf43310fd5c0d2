"""The engine of the EV, CVU and image operators. numba and OpenCV load when a model first needs them."""

from nnhal.server.kernels.ev.engine import EvEngine

__all__ = ["EvEngine"]
