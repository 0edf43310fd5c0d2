import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.ev import EvTensorDesc
from nnhal.server.kernels.ev import corners, klt
from tests.data import data_file
from tests.server.kernels.ev.running import run_op
from tests.server.kernels.ev.test_transfers import random_bits

DX = np.array([0, 1, 2, 3, 3, 3, 2, 1, 0, -1, -2, -3, -3, -3, -2, -1])


@pytest.fixture(scope="module")
def photo():
    return cv2.imread(str(data_file("models/photo_grace_hopper.bmp")), cv2.IMREAD_GRAYSCALE)


def features_of(listing):
    entries = listing[1:].reshape(-1, 3)
    assert not entries[listing[0] :].any()
    return list(map(tuple, entries[: listing[0]].tolist()))


def all_features(image, threshold):
    """FAST-9 from its definition, by y and then x."""
    shifted = [np.roll(image, (-dy, -dx), (0, 1)) for dx, dy in zip(DX, np.roll(DX, 4), strict=True)]
    ring = np.int16(shifted) - image
    arcs = np.array([np.roll(ring, -start, 0)[:9] for start in range(16)])
    scores = np.maximum(arcs.min(1), (-arcs).min(1)).max(0)
    scores = np.pad(np.where(scores > threshold, scores, 0)[3:-3, 3:-3], 3)
    places = zip(*np.nonzero(scores), strict=True)
    return [
        (x, y, scores[y, x]) for y, x in places if scores[y, x] == scores[y - 1 : y + 2, x - 1 : x + 2].max()
    ]


def test_histogram(device):
    images = random_bits((2, 30, 41), "uint8")
    [counts] = device.run_op("cvu.feature_histogram", [images], batch_size=2)
    assert counts.dtype == np.int32
    assert counts.tolist() == [np.bincount(image.ravel(), minlength=256).tolist() for image in images]


def test_descriptors_give_the_row_pitch():
    image = random_bits((20, 32), "uint8")
    desc = EvTensorDesc(sizes=(20, 25), strides_bytes=(32, 1), addr=2)
    [counts] = run_op("cvu.stage", [image], graph_family="FeatureHistogram", input_tensors=[desc])
    assert counts[0].tolist() == np.bincount(image[:, 2:27].ravel(), minlength=256).tolist()


@pytest.mark.parametrize("threshold", [0, 10, 30])
def test_fast_agrees_with_opencv_before_suppression(photo, threshold):
    scores = np.zeros_like(photo)
    corners.score_corners(photo, threshold, scores)
    theirs = cv2.KeyPoint_convert(cv2.FastFeatureDetector_create(threshold, False).detect(photo))
    assert len(theirs) > 1000
    np.testing.assert_array_equal(np.argwhere(scores)[:, ::-1], theirs)


@given(
    st.tuples(st.integers(7, 40), st.integers(7, 90)),
    st.sampled_from([0, 30, 100, 255]),
    st.sampled_from([1, 20, 2000]),
    st.tuples(*[st.sampled_from([1, 3, 8, 2**31 - 1])] * 2),
    st.sampled_from([0, 1, 2, 5, 10, 2**31 - 1]),
)
def test_grid_and_distance_act_only_on_overflow(shape, threshold, most, grid, distance):
    image = random_bits(shape, "uint8") & 0xE0  # coarse, for ties
    expected = [tuple(map(int, each)) for each in all_features(image, threshold)]
    if len(expected) > most:
        cells, ranked, taken = {}, [], []
        for x, y, score in sorted(expected, key=lambda each: -each[2]):
            cell = x * grid[0] // shape[1], y * grid[1] // shape[0]
            cells[cell] = cells.get(cell, 0) + 1
            ranked.append((cells[cell], -score, y, x))
        for _, _, y, x in sorted(ranked):
            if len(taken) < most and all((x - u) ** 2 + (y - v) ** 2 >= distance**2 for u, v in taken):
                taken.append((x, y))
        expected = [each for each in expected if each[:2] in taken]
    attributes = {"threshold": threshold, "max_features": most, "grid_x": grid[0], "grid_y": grid[1]}
    [listing] = run_op("cvu.grider_fast", [image], min_px_dist=distance, **attributes)
    assert features_of(listing[0]) == expected


def test_brief_offsets_example():
    assert corners.BRIEF_OFFSETS.ravel()[:8].tolist() == [-1, 1, -9, -10, -11, -5, 6, 3]
    assert corners.BRIEF_OFFSETS.sum() == 9


def test_descriptors_compare_pairs_around_inner_features():
    images = random_bits((2, 50, 60), "uint8")
    listings, descriptors = run_op("cvu.track_descriptor", [images], batch_size=2)
    ax, ay, bx, by = corners.BRIEF_OFFSETS.T
    for image, listing, rows in zip(images, listings, descriptors, strict=True):
        features = features_of(listing)
        assert features == [
            each for each in all_features(image, 30) if 15 <= each[0] <= 44 and 15 <= each[1] <= 34
        ]
        bits = [image[y + ay, x + ax] < image[y + by, x + bx] for x, y, _ in features]
        assert rows.tobytes() == np.packbits(bits, bitorder="little").tobytes().ljust(500 * 32, b"\0")


def halved(image):
    wide = np.pad(image.astype(int), 1, "edge")
    rows = wide[:-2] + 2 * wide[1:-1] + wide[2:]
    return np.uint8((rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:] + 8)[::2, ::2] >> 4)


@pytest.mark.parametrize("shape", [(1, 1), (7, 8), (10, 131)])
def test_pyramid(shape):
    image = random_bits(shape, "uint8")
    half = np.empty(klt.level_shapes(*shape, 1)[0], np.uint8)
    klt.halve(image, half)
    np.testing.assert_array_equal(half, halved(image))


def pyramids_of(before, after, levels):
    return [(before, after), *(pyramids_of(halved(before), halved(after), levels - 1) if levels else ())]


def tracked(pyramids, q, h):
    """One point, step by step in float64."""

    def window(image, corner):
        return image[corner[1] - h : corner[1] + h + 1, corner[0] - h : corner[0] + h + 1].astype(float)

    v = np.zeros(2)
    for level, (before, after) in reversed(list(enumerate(pyramids))):
        i, g, n = q >> level, np.floor(v).astype(int), np.array(before.shape[::-1])
        r = v - g
        if not all((i - h - 1 >= 0) & (i + h + 2 <= n) & (i + g - h - 4 >= 0) & (i + g + h + 6 <= n)):
            return (*q, 0)
        slopes = np.array(
            [(window(before, i + d) - window(before, i - d)).ravel() / 2 for d in np.eye(2, dtype=int)]
        )
        if np.linalg.det(slopes @ slopes.T) < 1e-6:
            return (*q, 0)
        for _ in range(30):
            corner, (a, b) = i + g + np.floor(r).clip(-4, 4).astype(int), r % 1
            taps = [((x, y), (a if x else 1 - a) * (b if y else 1 - b)) for x in (0, 1) for y in (0, 1)]
            sample = sum(weight * window(after, corner + tap) for tap, weight in taps)
            step = np.linalg.solve(slopes @ slopes.T, slopes @ (window(before, i) - sample).ravel())
            r += step
            if step @ step < 0.0009:
                break
        v = 2 * (g + r) - (q >> (level - 1) & 1) if level else g + r
    return (*(q + v), 1)


def shifted(image, shift):
    move = np.float32([[1, 0, shift[0]], [0, 1, shift[1]]])
    return cv2.warpAffine(
        image, move, image.shape[::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
    )


@pytest.mark.parametrize("shift", [(0.375, -0.625), (-6.25, 9.5)])
def test_klt_recovers_a_sub_pixel_shift_of_a_photo(device, photo, shift):
    [listing] = device.run_op("cvu.grider_fast", [photo], max_features=300)
    points = np.int32(features_of(listing[0]))[:, :2]
    moved, status = device.run_op(
        "cvu.track_klt", [photo, shifted(photo, shift), points], num_points=len(points)
    )
    found = status[0, :, 0] == 1
    inner = ((points >= 130) & (points < np.array(photo.shape[::-1]) - 140)).all(1)
    assert inner.sum() > 50
    assert found[inner].all()
    errors = np.hypot(*(moved[0] - points - shift)[found].T)
    assert np.percentile(errors, 99) < 0.15
    # Bilinear sampling biases the odd point further, and by just as much in float64.
    pyramids = pyramids_of(photo, shifted(photo, shift), 3)
    for point, result in zip(points[found][errors >= 0.15], moved[0][found][errors >= 0.15], strict=True):
        np.testing.assert_allclose(result, tracked(pyramids, point, 10)[:2], atol=0.001)
    np.testing.assert_array_equal(moved[0][~found], points[~found])


@pytest.mark.parametrize(("levels", "half"), [(0, 3), (2, 5), (1, 15)])
def test_klt_follows_its_definition(levels, half):
    before = cv2.GaussianBlur(random_bits((121, 150), "uint8"), None, 2)
    before[40:80, 30:70] = 128
    after = shifted(before, (1.25, -0.5))
    points = np.random.default_rng(0).integers(-3, 150, (200, 2), np.int32)
    points[:2] = [(2**31 - 1, 50), (50, -(2**31))]
    pyramids = pyramids_of(before, after, levels)
    expected = np.array([tracked(pyramids, point.astype(int), half) for point in points])

    attributes = {"num_points": 200, "max_level": levels, "win_half": half, "fast_threshold": 3}
    moved, status, listing = run_op(
        "cvu.track_klt", [before, after, points], detect_new_features=1, **attributes
    )
    assert 10 < expected[:, 2].sum() < 190
    np.testing.assert_array_equal(status[0, :, 0], expected[:, 2])
    np.testing.assert_allclose(moved[0], expected[:, :2], atol=0.01)
    np.testing.assert_array_equal(listing, run_op("cvu.grider_fast", [after], threshold=3)[0])


@pytest.mark.parametrize(
    ("name", "attributes", "named"),
    [
        ("grider_fast", {"threshold": 256}, "threshold"),
        ("grider_fast", {"max_features": 0}, "max_features"),
        ("grider_fast", {"grid_x": 0}, "grid_x"),
        ("grider_fast", {"min_px_dist": -2}, "min_px_dist"),
        ("grider_fast", {"batch_size": 65}, "batch_size"),
        ("grider_fast", {"batch_size": 4}, "height"),
        ("grider_fast", {"width": 21}, "input_image"),
        ("grider_fast", {"graph_id": 238}, "graph_id"),
        ("grider_fast", {"input_tensors": [EvTensorDesc(sizes=(21, 20))]}, "reaches outside"),
        ("grider_fast", {"output_tensors": [EvTensorDesc(sizes=(1501,))]}, "output_tensors"),
        ("grider_fast", {"requested_run_target": "cpu"}, "only on EV74"),
        ("track_descriptor", {}, "width must be 31"),
        ("track_descriptor", {"descriptor_words": 4}, "descriptor_words"),
        ("track_klt", {}, "num_points"),
        ("track_klt", {"num_points": 2}, "input_points"),
        ("track_klt", {"num_points": 1, "win_half": 16}, "win_half"),
        ("track_klt", {"num_points": 1, "max_level": 5}, "max_level"),
        ("track_klt", {"num_points": 1, "max_iters": 0}, "max_iters"),
    ],
)
def test_bad_input_is_refused_by_field(name, attributes, named):
    image = np.zeros((20, 20), np.uint8)
    with pytest.raises(HalError, match=named) as refusal:
        run_op(
            f"cvu.{name}",
            [image, image, np.int32([[1, 1]])] if name == "track_klt" else [image],
            **attributes,
        )
    assert refusal.value.status == ErrorStatus.INVALID_ARGUMENT
