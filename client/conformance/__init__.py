"""Android's NNAPI test cases, and a runner that puts any server through them."""

from nnhal.client.conformance.cases import Case, load_cases
from nnhal.client.conformance.comparison import Mismatch, check_failure, check_outputs
from nnhal.client.conformance.modes import MODES
from nnhal.client.conformance.runner import Outcome, run_cases, select_cases, tally

__all__ = [
    "MODES",
    "Case",
    "Mismatch",
    "Outcome",
    "check_failure",
    "check_outputs",
    "load_cases",
    "run_cases",
    "select_cases",
    "tally",
]
