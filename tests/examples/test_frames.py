import cv2
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from examples import classify_frame, detect, track_features
from tests.data import data_file


@pytest.mark.parametrize("kind", ["uint8", "int8_ptq"])
def test_a_frame_and_a_jpeg_are_a_cat(device, kind):
    model, photo = (
        data_file(f"models/coral_mobilenet_v2_224_{kind}.tflite"),
        data_file("models/photo_cat_720p.jpg"),
    )
    labels = data_file("models/labels_imagenet.txt").read_text().splitlines()
    best = classify_frame.classify(device, model, photo)
    assert {source: labels[index].split()[-1] for source, index in best.items()} == {
        "NV12": "cat",
        "JPEG": "cat",
    }


def test_detections_are_those_of_litert_in_the_photos_pixels(device):
    path, photo = (
        data_file("models/coral_traffic_detect_uint8.tflite"),
        data_file("models/photo_cat_720p.jpg"),
    )
    boxes, classes, scores = detect.detect(detect.prepare(device, path), photo.read_bytes())

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    image, *memories = interpreter.get_input_details()
    canvas = np.pad(
        cv2.resize(cv2.imread(str(photo), cv2.IMREAD_COLOR_RGB), (256, 144)), [(56, 56), (0, 0), (0, 0)]
    )
    scale, zero_point = image["quantization"]
    stored = np.rint((canvas - 127.5) / 127.5 / scale + zero_point).clip(0, 255)
    interpreter.set_tensor(image["index"], np.uint8([stored]))
    for memory in memories:
        interpreter.set_tensor(memory["index"], np.full(memory["shape"], memory["quantization"][1], np.uint8))
    interpreter.invoke()
    expected = [interpreter.get_tensor(each["index"])[0] for each in interpreter.get_output_details()[:4]]
    count = int(expected[3])
    assert len(boxes) == count > 5
    assert (classes.tolist(), scores.tolist()) == (expected[1][:count].tolist(), expected[2][:count].tolist())
    in_photo = (expected[0][:count, [1, 0, 3, 2]] * 1280 - [0, 280, 0, 280]).clip(0, [1280, 720] * 2)
    np.testing.assert_allclose(boxes, in_photo, atol=1e-3)


def test_tracks_follow_the_camera(device):
    images = list(track_features.frames())
    tracks = track_features.track(device, images)
    errors = np.linalg.norm(cv2.transform(tracks[:-1], track_features.TURN) - tracks[1:], axis=-1)
    assert tracks.shape[1] > 100
    assert np.median(errors) < 0.15
    assert (track_features.draw(images[-1], tracks)[..., 2] == 255).sum() > 5 * tracks.shape[1]
