"""Trains the network of `nnhal demo`, and writes it with its held-out images to cli/digits.npz.

    pip install scikit-learn && python examples/train_digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8x8 pixels, from 0 to 16.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

images, digits = load_digits(return_X_y=True)
train_images, test_images, train_digits, test_digits = train_test_split(
    images, digits, test_size=0.2, stratify=digits, random_state=0
)
network = MLPClassifier(hidden_layer_sizes=(32,), max_iter=1000, random_state=0)
network.fit(train_images / 16, train_digits)
print(f"held-out accuracy: {network.score(test_images / 16, test_digits):.1%}")

np.savez_compressed(
    Path(__file__).parent.parent / "cli" / "digits.npz",
    hidden_weights=network.coefs_[0].T.astype(np.float32),
    hidden_bias=network.intercepts_[0].astype(np.float32),
    output_weights=network.coefs_[1].T.astype(np.float32),
    output_bias=network.intercepts_[1].astype(np.float32),
    images=test_images.astype(np.uint8),
    digits=test_digits.astype(np.uint8),
)
