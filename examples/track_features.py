"""Finds corners in a generated scene, follows them as the camera turns, and draws their tracks.

python examples/track_features.py tracks.png
"""

import argparse
import itertools

import cv2
import numpy as np

from nnhal.client import connect, embedded

WIDTH, HEIGHT, FRAMES = 640, 400, 12
TURN = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), 0.7, 1.004)  # from each frame to the next


def scene():
    rng = np.random.default_rng(1)
    image = np.full((HEIGHT, WIDTH), 110, np.uint8)
    for _ in range(220):
        box = rng.uniform(0, (WIDTH, HEIGHT)), rng.uniform(14, 60, 2), rng.uniform(0, 90)
        cv2.fillPoly(image, [np.int32(cv2.boxPoints(box))], int(rng.integers(20, 220)), cv2.LINE_AA)
    return image


def frames():
    first, motion = scene(), np.vstack([TURN, (0, 0, 1)])
    for index in range(FRAMES):
        moved = np.linalg.matrix_power(motion, index)[:2]
        yield cv2.warpAffine(first, moved, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


def track(device, images):
    """The positions, in every frame, of the features that were never lost: [frames, features, 2]."""
    [[listing]] = device.run_op("cvu.grider_fast", [images[0]], max_features=200, min_px_dist=18)
    tracks = [np.float32(listing[1:].reshape(-1, 3)[: listing[0], :2])]
    alive = np.ones(listing[0], bool)
    for previous, current in itertools.pairwise(images):
        # The tracker starts from whole pixels, so each point keeps its own fraction.
        start = np.int32(np.rint(tracks[-1]))
        [moved], [status] = device.run_op(
            "cvu.track_klt", [previous, current, start], num_points=len(start), max_level=1
        )
        tracks.append(tracks[-1] + moved - start)
        alive &= status[:, 0] == 1
    return np.array(tracks)[:, alive]


def draw(image, tracks):
    picture = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    for path in np.int32(np.rint(tracks * 16)).transpose(1, 0, 2):
        cv2.polylines(picture, [path], False, (0, 220, 255), 1, cv2.LINE_AA, shift=4)
        cv2.circle(picture, path[-1], 40, (40, 40, 255), -1, cv2.LINE_AA, shift=4)
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--target", help="a server's HOST:PORT; without it, a private one is started")
    args = parser.parse_args()
    images = list(frames())
    with connect(args.target) if args.target else embedded() as device:
        tracks = track(device, images)
    cv2.imwrite(args.picture, draw(images[-1], tracks))
    print(f"followed {tracks.shape[1]} features through {FRAMES} frames")
