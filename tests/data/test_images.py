import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from helpers import write, write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from varifocal import DataError, load_dataset
from varifocal.data.images import as_picture, fit_levels, is_image, read_header, read_image, read_pages

PIXELS = np.zeros((32, 48, 3), np.uint8)
PIXELS[:16, :16] = 200
PIXELS[16:, 32:] = 100


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize(
    "name, mode",
    [("a.jpg", m) for m in ("RGB", "L", "CMYK")]
    + [("a.png", m) for m in ("RGBA", "LA", "P")]
    + [("a.tif", m) for m in ("RGB", "RGBA", "L", "LA", "P", "CMYK")]
    + [(f"a.{suffix}", "RGB") for suffix in ("webp", "bmp", "gif", "ppm", "jp2", "avif")],
)
def test_every_format_and_mode_gives_rgb(tmp_path, name, mode):
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, lossless=True)
    pixels, size = read_image(tmp_path / name)
    assert is_image(name) and np.array_equal(read_image((tmp_path / name).read_bytes()).pixels, pixels)
    assert size == (48, 32) and abs(pixels.astype(int) - PIXELS).max() <= 2


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png").pixels == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_images_come_out_upright(tmp_path, orientation, suffix):
    stored = Image.fromarray(PIXELS)
    path = tmp_path / f"a.{suffix}"
    stored.save(path, exif=exif(orientation), lossless=True)
    stored.info["exif"] = exif(orientation).tobytes()
    upright = ImageOps.exif_transpose(stored)
    assert read_header(path).size == read_image(path).size == upright.size
    assert abs(read_image(path).pixels.astype(int) - np.asarray(upright)).max() <= 2


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("stored_frame", [True, False])
def test_the_declared_size_tells_which_frame_the_boxes_use(tmp_path, orientation, stored_frame):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif(orientation))
    upright = read_image(tmp_path / "a.png").pixels

    def bright_box(pixels):
        y, x = np.nonzero(pixels[..., 0] == 200)
        return [x.min(), y.min(), x.max() + 1, y.max() + 1]

    frame = PIXELS if stored_frame else upright
    row = ",".join(map(str, [*frame.shape[1::-1], *bright_box(frame)]))
    write(tmp_path / "t.csv", f"file,width,height,xmin,ymin,xmax,ymax\na.png,{row}")
    assert load_dataset(tmp_path).splits["train"].boxes.tolist() == [bright_box(upright)]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_their_range(tmp_path, name, channels):
    values = np.linspace(300, 4095, 24 * channels).round().astype(np.uint16).reshape(4, 6, channels)
    cv2.imwrite(str(tmp_path / name), values[..., ::-1])
    assert fit_levels([str(tmp_path / name)]) == (300, 4095)
    assert abs(read_image(tmp_path / name).pixels - values / 4095 * 255).max() < 0.51
    assert abs(read_image(tmp_path / name, (0, 8190)).pixels - values / 8190 * 255).max() < 0.51


def test_a_large_jpeg_can_be_decoded_small(tmp_path):
    pixels, size = read_image(write_image(tmp_path / "a.jpg", (800, 400)), long_side=150)
    assert size == (800, 400) and pixels.shape == (100, 200, 3)


def test_damaged_and_huge_files_are_refused(tmp_path):
    whole = write_image(tmp_path / "a.jpg").read_bytes()
    png = bytearray(write_image(tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", 50_000, 50_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    for contents, message in (whole[:-900], "truncated"), (b"text", "not a JPEG"), (bytes(png), "limit of 175,000,000"):
        with pytest.raises(DataError, match=f"bad.jpg: .*{message}"):
            read_image(write(tmp_path / "bad.jpg", contents))


def test_heic_is_refused_by_name(tmp_path):
    assert is_image("a.HEIC")
    with pytest.raises(DataError, match=r"a\.jpg: HEIC .* convert"):
        read_header(write(tmp_path / "a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100)))


def test_a_jpeg_that_lacks_only_its_end_marker_is_read(tmp_path):
    whole = write_image(tmp_path / "a.jpg").read_bytes()
    assert np.array_equal(read_image(whole[:-2]).pixels, read_image(whole).pixels)


COLOURS = np.random.default_rng(0).integers(0, 256, (4, 6, 6), np.uint8).repeat(4, 0).repeat(4, 1)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("bands", [2, 3, 4, 6])
@pytest.mark.parametrize("kind, white", [("uint8", 255), ("uint16", 4095), ("int32", 65535), ("float32", 1)])
def test_a_tiff_gives_its_first_three_bands(tmp_path, planar, bands, kind, white):
    values = (COLOURS[..., :bands] * (white / 255)).astype(kind)
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.moveaxis(values, 2, 0) if planar else values,
        photometric="rgb" if bands == 4 else "minisblack",  # the first marks the fourth band as alpha
        planarconfig="separate" if planar else "contig",
        compression="lzw",
        predictor=True,
    )
    pixels, size = read_image(tmp_path / "a.tif")
    assert size == (24, 16) and read_header(tmp_path / "a.tif").deep == (kind != "uint8")
    assert abs(pixels.astype(int) - COLOURS[..., :3])[..., :bands].max() <= 1


def test_other_kinds_of_tiff(tmp_path):
    grey = PIXELS[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", 255 - grey, photometric="miniswhite", bigtiff=True, tile=(16, 16))
    assert np.array_equal(read_image(tmp_path / "a.tif").pixels, PIXELS)
    Image.fromarray(grey > 0).save(tmp_path / "a.tif", compression="group4", exif=exif(6))
    assert np.array_equal(read_image(tmp_path / "a.tif").pixels, np.rot90(255 * (PIXELS > 0), -1))
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression="jpeg")
    assert abs(read_image(tmp_path / "a.tif").pixels.astype(int) - PIXELS).max() <= 2


@given(st.integers(0, 500), st.integers(0, 255), st.sampled_from(["TIFF", "PNG", "GIF"]))
def test_a_damaged_file_is_read_or_refused_by_name(position, value, kind):
    Image.fromarray(PIXELS[::4, ::4]).save(file := io.BytesIO(), kind)
    contents = bytearray(file.getvalue())
    contents[position % len(contents)] = value
    try:
        pixels, size = read_image(contents)
    except DataError as error:
        assert str(error).startswith("the bytes given: ")
    else:
        assert pixels.shape == (size[1], size[0], 3) and pixels.dtype == np.uint8


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_every_page_can_be_read(tmp_path, name):
    pages = [Image.new("L", (8, 4), value) for value in (10, 20, 30)]
    pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    assert read_header(tmp_path / name).pages == 3
    assert [(number, page.pixels.max()) for number, page in read_pages(tmp_path / name)] == [(0, 10), (1, 20), (2, 30)]


def test_an_overview_is_no_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PIXELS)
        file.write(PIXELS[::2, ::2], subfiletype=1)
    assert read_header(tmp_path / "a.tif").pages == 1


@pytest.mark.parametrize(
    "kind, place, value, declared",
    [
        ("uint16", np.s_[5, 5], 65535, False),
        ("uint16", np.s_[:, 5], 40000, False),
        ("uint16", np.s_[:8, 20:], 65535, False),
        ("uint16", np.s_[:8, 20:], 3000, True),
        ("int16", np.s_[:8, 20:], -9999, False),
        ("float32", np.s_[:8, 20:], -3.4e38, False),
        ("float32", np.s_[:8, 20:], np.nan, False),
        ("float32", np.s_[5, 5], np.inf, False),
    ],
)
def test_levels_survive_hot_pixels_and_missing_data(tmp_path, kind, place, value, declared):
    values = PIXELS[..., 0].astype(kind) * 4 + 100
    expected = values / 1023 * 255
    values[place] = value
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, str(value))] * declared)
    assert fit_levels([str(tmp_path / "a.tif")]) == (100, 900)
    errors = abs(read_image(tmp_path / "a.tif").pixels[..., 0] - expected)
    errors[place] = 0
    assert errors.max() < 0.51


def test_one_odd_image_does_not_set_a_data_sets_levels(tmp_path):
    for number in range(12):
        cv2.imwrite(str(tmp_path / f"{number}.png"), PIXELS.astype(np.uint16) * (4 if number else 300))
    write_image(tmp_path / "plain.jpg")
    assert fit_levels([str(path) for path in tmp_path.iterdir()]) == (0, 800)
    assert fit_levels([str(tmp_path / "plain.jpg")]) is None


def test_a_pillow_image_keeps_its_sixteen_bits(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), PIXELS.astype(np.uint16) * 4)
    assert np.array_equal(as_picture(Image.open(tmp_path / "a.png"), (0, 1020)).pixels, PIXELS)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("stray", [1.002, 1.2, -0.1, 40])
def test_floats_may_overshoot(white, stray):
    values = PIXELS / 255 * white
    values[0, 0, 0] = stray * white
    assert np.array_equal(as_picture(values).pixels[1:], PIXELS[1:])


def test_an_array_that_can_be_read_two_ways_is_refused():
    ten_bits = 0, 1020
    for values in PIXELS, PIXELS / 255, PIXELS.astype(np.uint16) * 4, PIXELS * 4.0:
        assert np.array_equal(as_picture(values, ten_bits).pixels, PIXELS)
    for kind in "float32", "int64":
        with pytest.raises(ValueError, match=r"uint8 if .* uint16 if"):
            as_picture(PIXELS.astype(kind), ten_bits)
    for values in (PIXELS - 115.0) / 58, PIXELS / 127.5 - 1, PIXELS / 70:
        with pytest.raises(ValueError, match="normalised"):
            as_picture(values)
    assert np.array_equal(as_picture(PIXELS / 510, (0, 0.5)).pixels, PIXELS)  # as the model's own files are read
