"""The demo's network and held-out digits, which examples/train_digits.py writes and credits."""

from importlib import resources

import numpy as np

from nnhal.hal import FusedActivationFunc, Model, ModelBuilder
from nnhal.hal.tensor import Array


def load_digits() -> tuple[Model, Array, Array]:
    """The model, images in the shape that it takes, and the digit that each shows."""
    with (resources.files("nnhal.cli") / "digits.npz").open("rb") as file:
        saved = dict(np.load(file))
    b = ModelBuilder()
    image = b.input("image", (1, 64))
    hidden = b.fully_connected(
        image, saved["hidden_weights"], saved["hidden_bias"], fused=FusedActivationFunc.RELU
    )
    logits = b.fully_connected(hidden, saved["output_weights"], saved["output_bias"])
    images = (saved["images"] / np.float32(16)).reshape(-1, 1, 64)
    return b.build(probabilities=b.softmax(logits)), images, saved["digits"]
