"""TIFF files of any bands, layout and number type, through tifffile."""

from typing import IO, Any

import numpy as np
import tifffile
from numpy import ndarray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from varifocal.data.pixels import MAX_PIXELS, Header, Samples, upright_size

MAX_BYTES = 4 * 2**30  # of one page, with all its bands
_PLAIN = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB
_ALPHAS = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA


class TiffReader:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        every_page: Any = tifffile.TiffFile(file).pages
        # Overviews, thumbnails and masks repeat an image. They are not further pages.
        self.pages = [page for page in every_page if not (page.is_reduced or page.is_mask)] or list(every_page)
        if not self.pages:
            raise ValueError("its data is damaged")
        first = self.pages[0]
        _check_size(first)
        bands = first.samplesperpixel - (_alpha_band(first) is not None)
        self.header = Header(
            size=upright_size((first.imagewidth, first.imagelength), _orientation(first)),
            orientation=_orientation(first),
            deep=first.dtype not in (np.uint8, np.bool_),
            pages=len(self.pages),
            bands=bands if first.photometric in _PLAIN else 3,
        )

    def read(self, number: int, long_side: float | None) -> tuple[Samples, tuple[int, int]]:
        page = self.pages[number]
        _check_size(page)
        size = upright_size((page.imagewidth, page.imagelength), _orientation(page))
        if page.photometric not in _PLAIN or np.min(page.bitspersample) < 8:
            # Palettes, CMYK, YCbCr and faxes need their colours converted. Pillow also turns them upright.
            with Image.open(self.file, formats=["TIFF"]) as image:
                image.seek(page.index)
                return Samples.of(np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))), size
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planar bands, H, W, interleaved bands]
        values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        alpha = None
        if (band := _alpha_band(page)) is not None:
            alpha = _true_alpha(values[..., band : band + 1])
            values = values[..., :band]
        values = values[..., :3]
        if "GDAL_NODATA" in page.tags and values.dtype != np.uint8:
            values = np.where(values == page.nodata, np.float32("nan"), values)
        return Samples(values, alpha, _orientation(page), page.photometric == PHOTOMETRIC.MINISWHITE), size


def _check_size(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "buif" or page.imagedepth != 1 or not page.size:
        raise ValueError("only flat images of integers or floats are read")
    if page.imagewidth * page.imagelength > MAX_PIXELS:
        raise Image.DecompressionBombError
    if page.nbytes > MAX_BYTES:
        raise ValueError(f"its bands take more than the limit of {MAX_BYTES // 2**30} GiB")


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _alpha_band(page: Any) -> int | None:
    first_extra = page.samplesperpixel - len(page.extrasamples)
    for index, kind in enumerate(page.extrasamples):
        if kind in _ALPHAS:
            return first_extra + index
    return None


def _true_alpha(band: ndarray) -> ndarray | None:
    """GDAL and tifffile mark any fourth band as alpha, such as infrared. True alpha is mostly clear or opaque."""
    opaque = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    if np.isin(band, [0, opaque]).mean() < 0.5:
        return None
    return band
