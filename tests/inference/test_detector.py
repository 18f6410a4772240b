import io
import json

import numpy as np
import pytest
import torch
from blobs import BlobRunner, blob_detector, crowd, number_in, numbered, scene, three
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import varifocal
from varifocal.inference.metadata import Preprocessing
from varifocal.inference.preprocessing import to_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BOXES = [[16, 16, 48, 48], [64, 32, 96, 96], [128, 64, 176, 112]]
YELLOW = scene(((16, 16, 48, 48), (255, 204, 0)), ((64, 32, 96, 96), (0, 153, 0)))
detector = blob_detector()


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_bytes_open_files_and_opencv_frames():
    contents = png(three())
    results = detector.predict([contents, bytearray(contents), memoryview(contents), io.BytesIO(contents)])
    results += detector.predict([three()[..., ::-1], contents, Image.fromarray(three())], bgr=True)
    results.append(detector.predict(three()[..., ::-1], bgr=True, tile=192))
    for found in results:
        assert found.names == ["red", "green", "blue"] and found.boxes.tolist() == BOXES
    with pytest.raises(varifocal.DataError, match="the bytes given: not a JPEG"):
        detector.predict(b"<html>")


@pytest.mark.parametrize(("white", "stray"), [(1, 1.002), (1, 1.2), (1, -0.1), (255, 256), (255, 290)])
def test_floats_that_overshoot(white, stray):
    pixels = three() / 255 * white
    pixels[0, 0, 0] = stray
    np.testing.assert_allclose(detector.predict(pixels).scores, [1, 0.8, 0.4])


def test_an_array_that_could_be_on_either_scale_is_refused():
    ten_bits = blob_detector(levels=(0, 1020))
    for pixels in three(), three() / 255, three().astype(np.uint16) * 4, three() * 4.0:
        np.testing.assert_allclose(ten_bits.predict(pixels).scores, [1, 0.8, 0.4])
    for dtype in np.float32, np.int64:
        with pytest.raises(ValueError, match="Give it as uint8"):
            ten_bits.predict(three().astype(dtype))


def test_filters():
    assert detector.predict(three(), classes=["blue", "red"]).names == ["red", "blue"]
    assert detector.predict(three(), classes="green", max_detections=1).names == ["green"]
    assert detector.predict(three(), threshold={"green": 0.9}).names == ["red", "blue"]
    assert detector.predict(crowd(60), threshold={"red": 0.2}, max_detections=500).counts() == {"red": 160}
    assert detector.predict(YELLOW).names == ["red", "green", "green"]
    assert detector.predict(YELLOW, agnostic=True).names == ["red", "green"]
    assert detector.predict(YELLOW, agnostic=True, classes=["green"]).boxes.tolist() == [BOXES[1]]
    assert detector.predict(scene(), agnostic=True, tile=100).names == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["Red"]}, "no class 'Red'; it has red, green, blue"),
        ({"classes": [0]}, "by name"),
        ({"classes": []}, "empty"),
        ({"threshold": {"cat": 0.5}}, "no class 'cat'"),
        ({"threshold": {"red": 40}}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"max_detections": 0}, "at least 1"),
        ({"stride": 1.5}, "whole number"),
        ({"tile": 8}, "at least 32"),
    ],
)
def test_bad_options_are_refused_before_any_image_is_read(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        detector.stream([], **options)


def test_a_crowd_is_whole_and_any_cut_is_marked():
    found = detector.predict(crowd())
    assert len(found) == 160 and not found.capped
    found = detector.predict(crowd(), max_detections=20)
    assert len(found) == 20 and found.capped
    with pytest.warns(UserWarning, match="max_detections"):
        weak = detector.predict(crowd(60), threshold=0)
    with pytest.warns(UserWarning, match="exported model"):
        fixed = blob_detector(max_detections=100).predict(crowd(), max_detections=500)
    assert (len(weak), weak.capped, len(fixed), fixed.capped) == (100, True, 100, True)


def test_boxes_come_back_through_a_stretch(monkeypatch):
    monkeypatch.setattr(Preprocessing, "resized", lambda *_: (96, 128))
    assert detector.predict(png(three())).boxes.tolist() == BOXES


def test_a_runner_with_a_fixed_size_gets_images_within_it():
    class Fixed(BlobRunner):
        input_size = 128, 64

        def find(self, pixels, *rest):
            assert pixels.shape == (64, 96, 3)
            return super().find(pixels, *rest)

    assert varifocal.Detector(Fixed(), detector.metadata).predict(png(three())).boxes.tolist() == BOXES


def test_a_batch_is_normalised_and_then_padded():
    settings = Preprocessing(64, (10, 20, 30), (2, 4, 8))
    images = [three()[:40, :70], three()[10:30, 10:20].astype(np.float32)]
    expected = np.zeros((2, 64, 96, 3))
    for padded, image in zip(expected, images):
        padded[: image.shape[0], : image.shape[1]] = (image - np.array(settings.mean)) / settings.std
    assert np.array_equal(to_batch(images, settings), expected.transpose(0, 3, 1, 2))


def test_a_lone_image_is_not_iterated(tmp_path):
    Image.fromarray(three()).save(path := tmp_path / "a.png")
    tensor = torch.from_numpy(three()).permute(2, 0, 1)
    for source in path, str(path), png(three()), three(), tensor, Image.fromarray(three()), np.array([path]):
        assert [found.boxes.tolist() for found in detector.stream(source)] == [BOXES]
    assert [len(found) for found in detector.stream(torch.stack([tensor] * 5), stride=2)] == [3, 3, 3]
    for source, message in (tmp_path, "a folder"), (tmp_path / "b.png", "No such"), (tmp_path / "b.mp4", "no such"):
        with pytest.raises(varifocal.DataError, match=message):
            detector.stream(source)


@pytest.mark.parametrize("kind", ["array", "tensor", "image", "bytes", "file", "path"])
def test_a_generator_may_refill_one_buffer(kind, tmp_path):
    array = scene()
    image = Image.fromarray(array)
    contents = bytearray()
    file = io.BytesIO()
    path = tmp_path / "frame.png"
    buffers = {"array": array, "tensor": torch.from_numpy(array), "image": image, "bytes": contents, "file": file}

    def frames():
        for number in range(20):
            array[:] = numbered(number)
            image.paste(Image.fromarray(array))
            contents[:] = png(array)
            file.seek(0)
            file.write(contents)
            path.write_bytes(contents)
            yield buffers.get(kind, path)

    assert [number_in(found) for found in detector.stream(frames())] == list(range(20))


def test_pages(tmp_path):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(3))
    first.save(path := tmp_path / "pages.tif", save_all=True, append_images=rest)
    assert [(found.frame, number_in(found)) for found in detector.stream(path, stride=2)] == [(0, 0), (2, 2)]
    with pytest.warns(UserWarning, match="only the first"):
        detector.predict(path)


@given(st.lists(st.booleans(), min_size=3, max_size=3) | st.slices(3) | st.lists(st.integers(-3, 2)))
def test_indexing_keeps_the_columns_together(index):
    found = detector.predict(three())
    part = found[index]
    rows = np.arange(3)[index]
    assert part.to_dicts() == [found.to_dicts()[row] for row in rows] and part.labels.tolist() == rows.tolist()


def test_results_as_text_and_json():
    found = detector.predict(three())
    expected = {"label": "blue", "score": 0.4, "probability": None, "box": BOXES[2]}
    assert json.loads(json.dumps(found[-1].to_dicts(), allow_nan=False)) == [expected]
    assert repr(found[:2]).splitlines() == [
        "Detections in 192x128 pixels: 1 red, 1 green",
        "  red    1.00  [16, 16, 48, 48]",
        "  green  0.80  [64, 32, 96, 96]",
    ]
    assert repr(detector.predict(crowd())).endswith("and 150 more") and repr(found[:0]).endswith("none")


def test_drawings_and_crops():
    pixels = three()
    found = detector.predict(pixels)
    drawn = found.draw(pixels)
    assert np.array_equal(pixels, three()) and (drawn[80, 64] != pixels[80, 64]).any()
    assert np.array_equal(drawn[80, 80], pixels[80, 80]) and np.array_equal(found[:0].draw(pixels), pixels)
    assert np.array_equal(found.draw(pixels[..., ::-1], bgr=True)[..., ::-1], drawn)
    assert np.array_equal(found.draw(png(pixels)), drawn)
    assert [crop.size for crop in found.crops(png(pixels))] == [(32, 32), (32, 64), (48, 48)]
    assert np.array_equal(found.crops(pixels)[1], np.full((64, 32, 3), [0, 204, 0]))
    for method in found.draw, found.crops:
        with pytest.raises(ValueError, match="these boxes are for"):
            method(pixels[:64])
