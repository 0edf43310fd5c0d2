"""Real models and the vendor suite's cases, which are not part of the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("NNHAL_TEST_DATA", ROOT.parent / "shared"))


def data_file(relative):
    """The path of a data file. Without it a test is skipped, or in CI fails."""
    path = DATA / relative
    if not path.exists():
        reason = f"needs {relative}: set NNHAL_TEST_DATA to the folder that holds it"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return path
