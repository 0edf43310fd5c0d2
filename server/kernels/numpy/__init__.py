"""The engine of last resort, and the oracle of the others: each operator's own numpy kernel."""

from nnhal.server.kernels.numpy.unit import NumpyUnit

__all__ = ["NumpyUnit"]
