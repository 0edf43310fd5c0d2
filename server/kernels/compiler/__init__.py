"""From a Model to a Program: validate, infer shapes, fold constants, partition, compile, plan.

compilation -> planner -> placement -> engines
"""

from nnhal.server.kernels.compiler.compilation import (
    compile_model,
    supported_extensions,
    supported_operations,
)
from nnhal.server.kernels.compiler.engines import load_runtimes

__all__ = ["compile_model", "load_runtimes", "supported_extensions", "supported_operations"]
