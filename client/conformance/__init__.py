"""Android's NNAPI test cases, and a runner that puts any server through them."""

from nnhal.client.conformance.cases import Case, load_cases
from nnhal.client.conformance.comparison import Mismatch, check_failure, check_outputs

__all__ = ["Case", "Mismatch", "check_failure", "check_outputs", "load_cases"]
