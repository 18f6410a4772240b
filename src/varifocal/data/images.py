"""The one image loader, for training and for prediction."""

import io
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, Union

import numpy as np
from numpy import ndarray
from PIL import ExifTags, Image

from varifocal.data import levels as scaling
from varifocal.data.levels import Levels
from varifocal.data.pixels import MAX_PIXELS, ORIENTATIONS, Header, Samples, from_array, to_rgb, upright_size
from varifocal.records import DataError

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["ORIENTATIONS", "Header", "Levels", "Picture", "is_image", "read_header", "read_image"]

# HEIC is among them so that such a photo gets a message, and is not passed over.
SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif",
})  # fmt: skip
VIDEO_SUFFIXES = frozenset({
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".ts", ".mts", ".m2ts", ".flv", ".3gp",
    ".ogv", ".mxf", ".mjpeg", ".mjpg", ".h264", ".h265",
})  # fmt: skip
LEVEL_SAMPLES = 200  # images that a data set's levels are fitted to

_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"  # none of which starts another program
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_JPEG_END = b"\xff\xd9"
# What the decoders raise for a damaged file.
_DAMAGE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    ArithmeticError,
    struct.error,
)


class Picture(NamedTuple):
    pixels: ndarray  # [H, W, 3], uint8 RGB, upright; perhaps decoded at a fraction of `size`
    size: tuple[int, int]

    def crop(self, window: Sequence[int]) -> Picture:
        left, top, right, bottom = window
        return Picture(self.pixels[top:bottom, left:right], (right - left, bottom - top))


Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]  # an image file, or its contents
Source = Union[Encoded, Image.Image, ndarray, "Tensor", Picture]


class Reader(Protocol):
    header: Header

    def read(self, number: int, long_side: float | None) -> tuple[Samples, tuple[int, int]]:
        """A page's values, and its full size when upright."""


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def is_video(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def is_encoded(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def is_tensor(source: object) -> bool:
    return hasattr(source, "is_floating_point")  # an exported model runs without importing torch


def contents_of(source: Any) -> IO[bytes]:
    """Bytes, or all of an open file, as a file of our own."""
    if not hasattr(source, "read"):
        return io.BytesIO(source)
    if source.seekable():
        source.seek(0)
    copy = io.BytesIO(source.read())
    copy.name = getattr(source, "name", None)
    return copy


def read_header(source: Encoded) -> Header:
    with _opened(source) as reader:
        return reader.header


def read_image(
    source: Encoded,
    levels: Levels | None = None,
    *,
    long_side: float | Callable[[Header], float] | None = None,
    on_header: Callable[[Header], None] | None = None,
) -> Picture:
    """Decode a file's first page. With `long_side`, a JPEG may come out smaller, but not smaller than that."""
    with _opened(source) as reader:
        if callable(long_side):
            long_side = long_side(reader.header)
        samples, size = reader.read(0, long_side)
    if on_header:
        on_header(reader.header)
    return Picture(to_rgb(samples, levels), size)


def read_pages(source: Encoded, levels: Levels | None = None, stride: int = 1) -> Iterator[tuple[int, Picture]]:
    """Each page of a TIFF, or each frame of an animation, with its number."""
    with _opened(source) as reader:
        for number in range(0, reader.header.pages, stride):
            samples, size = reader.read(number, None)
            yield number, Picture(to_rgb(samples, levels), size)


def as_picture(source: Any, levels: Levels | None = None, *, bgr: bool = False) -> Picture:
    """Any `Source`, at its full size. `bgr` gives the order of an array's or a tensor's channels."""
    if isinstance(source, Picture):
        return source
    if is_encoded(source):
        return read_image(source, levels)
    if isinstance(source, Image.Image):
        return _from_pillow(source, levels)
    if is_tensor(source):
        source = _tensor_values(source)
    if not isinstance(source, ndarray):
        raise TypeError(f"expected a path, bytes, a PIL image, an array or a tensor, not {type(source).__name__}")
    pixels = from_array(source, levels, bgr=bgr)
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]))


def fit_levels(paths: Sequence[str]) -> Levels | None:
    """Levels for the images of more than 8 bits among `paths`, so that all are scaled alike, now and later."""
    ranges = []
    for path in paths[:: max(1, math.ceil(len(paths) / LEVEL_SAMPLES))]:
        with suppress(DataError):  # it is reported when training meets it
            if read_header(path).deep:
                ranges.append(value_range(path))
    return scaling.shared_levels([each for each in ranges if each])


def value_range(path: str) -> Levels | None:
    with _opened(path) as reader:
        return scaling.value_range(reader.read(0, None)[0].bands)


def _tensor_values(tensor: Any) -> ndarray:
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16
    if tensor.ndim == 3 and tensor.shape[0] in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    return tensor.numpy(force=True)


def _from_pillow(image: Any, levels: Levels | None) -> Picture:
    if _is_deep(image) and getattr(image, "tile", None) and image.filename and not image.tell():
        return read_image(image.filename, levels)  # Pillow would keep only the high byte of 16-bit colour
    image.load()
    # Pillow has turned a TIFF upright already.
    orientation = 1 if image.format == "TIFF" else _orientation(image)
    samples = Samples.of(_values(image), orientation)
    return Picture(to_rgb(samples, levels), upright_size(image.size, orientation))


@contextmanager
def _opened(source: Any) -> Iterator[Reader]:
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else getattr(source, "name", None) or "the bytes given"
    start = b""
    try:
        with open(source, "rb") if is_path else contents_of(source) as file:
            start = file.read(12)
            file.seek(0)
            if start.startswith(_TIFF_SIGNATURES):
                from varifocal.data.tiff import TiffReader

                yield TiffReader(file)
            else:
                yield _PillowReader(file)
    except Image.DecompressionBombError as error:
        raise DataError(f"{name}: the image has more than the limit of {MAX_PIXELS:,} pixels") from error
    except _DAMAGE as error:
        if start[4:8] == b"ftyp" and start[8:] in _HEIC_BRANDS:
            cause = "HEIC images are not read; convert them to JPEG, for example with `heif-convert`"
        elif isinstance(error, Image.UnidentifiedImageError) and is_video(str(name)):
            cause = "this is a video; `stream` reads its frames"
        elif isinstance(error, Image.UnidentifiedImageError):
            cause = "not a JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, PNM or JPEG 2000 image, or a damaged one"
        else:
            cause = f"cannot read the image: {getattr(error, 'strerror', None) or error}"
        raise DataError(f"{name}: {cause}") from error


class _PillowReader:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.image = image = Image.open(file, formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        orientation = _orientation(image)
        # A phone's JPEG may hold a preview or a depth map, which is no page.
        pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        bands = 1 if Image.getmodebase(image.mode) == "L" else 3
        self.header = Header(upright_size(image.size, orientation), orientation, _is_deep(image), pages, bands)

    def read(self, number: int, long_side: float | None) -> tuple[Samples, tuple[int, int]]:
        image = self.image
        if number:
            image.seek(number)
        if long_side:
            scale = long_side / max(image.size)
            image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        if self.header.deep and image.mode[0] not in "IF":
            values = self._deep_colour()
        else:
            try:
                values = _values(image)
            except OSError as error:
                if image.format != "JPEG" or "truncated" not in str(error):
                    raise
                values = self._jpeg_without_end()
        return Samples.of(values, self.header.orientation), self.header.size

    def _contents(self) -> bytes:
        self.file.seek(0)
        return self.file.read()

    def _deep_colour(self) -> ndarray:
        import cv2  # Pillow keeps only the high byte of 16-bit colour

        values = cv2.imdecode(np.frombuffer(self._contents(), np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None:
            raise ValueError("its data is damaged")
        if values.ndim == 2:
            return values
        return values[..., [2, 1, 0, 3][: values.shape[2]]]

    def _jpeg_without_end(self) -> ndarray:
        """Some cameras leave out the end marker. The picture is whole if what we put after it changes nothing."""
        endings = _JPEG_END, b"\x55" * 64 + _JPEG_END
        first, second = (_values(Image.open(io.BytesIO(self._contents() + ending))) for ending in endings)
        if not np.array_equal(first, second):
            raise ValueError("the JPEG is cut short (truncated)")
        return first


def _orientation(image: Image.Image) -> int:
    # To look for EXIF data that its header does not announce, Pillow would decode a whole PNG.
    if "exif" not in image.info:
        return 1
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _is_deep(image: Any) -> bool:
    if image.mode[0] in "IF":
        return True
    if not getattr(image, "tile", None) or image.format == "BMP":  # whose 16 bits are for all three colours
        return False
    decoder, _, _, arguments = image.tile[0]
    if decoder == "ppm":
        return arguments[-1] > 255
    return ";16" in str(arguments)


def _values(image: Image.Image) -> ndarray:
    if image.mode[0] in "IF":
        return np.asarray(image)
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.asarray(image)
