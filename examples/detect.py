"""Boxes, classes and scores, in a picture's own pixels, from any model that ends in SSD's post-processing.

python examples/detect.py detector.tflite street.jpg
"""

import argparse
from pathlib import Path

import numpy as np

from nnhal.client import Preprocess, connect, embedded


def prepare(device, model_path):
    """Pictures are padded rather than stretched, and scaled to the -1 to 1 that SSD models expect."""
    return device.prepare(model_path, preprocess=Preprocess("JPEG", mean=0.5, stddev=0.5, letterbox=True))


def detect(model, encoded):
    """Rows of left, top, right, bottom, with a class and a score for each."""
    # A detector for video takes its memory of earlier frames as further inputs. One picture has none.
    blanks = [
        np.full(info.shape, info.quantization.zero_point if info.quantization else 0, info.dtype)
        for info in model.inputs[1:]
    ]
    outputs = model.run(encoded, *blanks)
    if outputs[0].ndim == 3:
        boxes, classes, scores, count = outputs[:4]
    else:  # the order in which TensorFlow 2 exports them
        scores, boxes, count, classes = outputs[:4]
    found = np.s_[0, : int(count.item())]
    return model.frame_mapping(encoded).boxes(boxes[found]), classes[found].astype(int), scores[found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("picture", type=Path, help="a JPEG or PNG file")
    parser.add_argument("--threshold", type=float, default=0.4, help="the lowest score to print")
    parser.add_argument("--target", help="a server's HOST:PORT; without it, a private one is started")
    args = parser.parse_args()
    with connect(args.target) if args.target else embedded() as device:
        detections = detect(prepare(device, args.model), args.picture.read_bytes())
    for box, label, score in zip(*detections, strict=True):
        if score >= args.threshold:
            print(f"class {label}, score {score:.2f}, box {box.round().astype(int).tolist()}")
