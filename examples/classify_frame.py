"""A camera frame in, a label out: the server converts, scales and quantizes, then runs the network.

python examples/classify_frame.py mobilenet.tflite labels.txt photo.jpg
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from nnhal.client import Preprocess, connect, embedded

WIDTH, HEIGHT = 1920, 1080
# MobileNet was trained on values from -1 to 1.
NORMALIZATION = {"mean": 0.5, "stddev": 0.5}


def camera_frame(photo):
    """The photo as a camera would send it: 1080p NV12."""
    planar = cv2.cvtColor(cv2.resize(cv2.imread(str(photo)), (WIDTH, HEIGHT)), cv2.COLOR_BGR2YUV_I420)
    interleaved = planar[HEIGHT:].reshape(2, -1).T
    return np.vstack([planar[:HEIGHT], interleaved.reshape(-1, WIDTH)])


def classify(device, model_path, photo):
    """The best class of the raw frame, and of the JPEG file itself."""
    best = {}
    for preprocess, data in [
        (Preprocess("NV12", size=(WIDTH, HEIGHT), **NORMALIZATION), camera_frame(photo)),
        (Preprocess("JPEG", **NORMALIZATION), photo.read_bytes()),
    ]:
        with device.prepare(model_path, preprocess=preprocess) as model, model.burst() as burst:
            [scores] = burst.run(data)
        best[preprocess.format] = int(scores.argmax())
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "labels", "photo"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--target", help="a server's HOST:PORT; without it, a private one is started")
    args = parser.parse_args()
    labels = args.labels.read_text().splitlines()
    with connect(args.target) if args.target else embedded() as device:
        for kind, index in classify(device, args.model, args.photo).items():
            print(f"{kind}: {labels[index].strip()}")
