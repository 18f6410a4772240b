import struct
import zlib

import cv2
import numpy as np
import pytest
from helpers import write, write_image
from PIL import Image, ImageOps

from varifocal import DataError, load_dataset
from varifocal.data.images import read_header, read_image, value_range

PIXELS = np.zeros((32, 48, 3), np.uint8)
PIXELS[:16, :16], PIXELS[16:, 32:] = 200, 100


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize(
    "name, mode",
    [("a.jpg", m) for m in ("RGB", "L", "CMYK")]
    + [("a.png", m) for m in ("RGBA", "LA", "P")]
    + [("a.webp", "RGB"), ("a.tif", "CMYK"), ("a.bmp", "RGB")],
)
def test_every_format_and_mode_gives_rgb(tmp_path, name, mode):
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, lossless=True)
    pixels, size = read_image(tmp_path / name)
    assert size == (48, 32) and abs(pixels.astype(int) - PIXELS).max() <= 2


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png").pixels == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_images_come_out_upright(tmp_path, orientation, suffix):
    stored, path = Image.fromarray(PIXELS), tmp_path / f"a.{suffix}"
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


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_their_range(tmp_path, name, channels):
    values = np.linspace(300, 4095, 24 * channels).round().astype(np.uint16).reshape(4, 6, channels)
    cv2.imwrite(str(tmp_path / name), values[..., ::-1])
    assert value_range(str(tmp_path / name)) == (300, 4095)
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
