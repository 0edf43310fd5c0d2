"""What each release stored still opens, and gives the outputs that it gave then."""

import shutil

import numpy as np

from nnhal.client import embedded
from tests.data import data_file


def check(release, open_model):
    files = list(release.glob("*.nnhal"))
    assert files
    with np.load(release / "expected.npz") as expected:
        for file in files:
            [output], wanted = open_model(file).run(expected[f"{file.stem}_x"]), expected[f"{file.stem}_y"]
            # Float kernels round differently from one processor to another.
            tolerance = 1e-5 if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(output, wanted, tolerance, tolerance, err_msg=file.name, strict=True)


def releases():
    found = [file.parent for file in data_file("released").glob("*/expected.npz")]
    assert found
    return found


def test_model_files(device):
    for release in releases():
        check(release, device.prepare)


def test_cache_directories(tmp_path):
    for release in releases():
        with embedded(cache_dir=shutil.copytree(release / "cache", tmp_path / release.name)) as device:
            check(release, lambda file: device.prepare_model_from_cache(file.stem.encode().ljust(32, b"\0")))
