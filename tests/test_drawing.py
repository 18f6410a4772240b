import numpy as np
import pytest
from blobs import blob_detector, three
from PIL import Image, ImageDraw, features

from varifocal import fonts

NAMES = ["猫", "बिल्ली", "قطة سوداء"]


@pytest.fixture
def no_system_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_system_paths", list)
    fonts._path_for.cache_clear()
    yield
    fonts._path_for.cache_clear()


def ink(text):
    mask = fonts.rendered(text, 24)
    return np.asarray(mask.crop(mask.getbbox()))


@pytest.mark.parametrize(("name", "other"), [("猫", "狗"), ("कमल", "नगर"), ("बिल्ली A猫", "बिल्ली A狗")])
def test_letters_are_drawn_and_not_empty_boxes(name, other):
    if not fonts.can_write(name):
        pytest.skip("needs fonts for Chinese and Hindi")
    assert not np.array_equal(ink(name), ink(other))


@pytest.mark.skipif(not features.check("raqm"), reason="needs FriBiDi")
def test_arabic_words_run_from_right_to_left():
    first_word = ink(NAMES[2].split()[0])
    line = Image.new("L", (200, 40))
    ImageDraw.Draw(line).bitmap((0, 0), fonts.rendered(NAMES[2], 24), 255)
    right_end = line.crop((line.getbbox()[2] - first_word.shape[1], 0, 200, 40))
    assert abs(np.asarray(right_end).sum() / first_word.sum() - 1) < 0.03


def test_a_name_without_a_font_becomes_its_number(no_system_fonts):
    with pytest.warns(UserWarning, match="class 猫 is drawn as #1"):
        drawn = blob_detector(["é", "猫", "blue"]).predict(three()).draw(three())
    assert np.array_equal(drawn, blob_detector(["é", "#1", "blue"]).predict(three()).draw(three()))


def test_scripts_that_need_shaping_are_not_drawn_without_it(monkeypatch):
    monkeypatch.setattr(features, "check", lambda _: False)
    assert [fonts.can_write(name) for name in ["кот", *NAMES[1:]]] == [True, False, False]
