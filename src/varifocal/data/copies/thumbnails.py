"""What stands for an image when images are compared: a small grey square."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from numpy import ndarray
from PIL import Image

from varifocal.console import progress_bar
from varifocal.data.images import read_image
from varifocal.prefetch import CORES, prefetched
from varifocal.records import DataError

SIDE = 48
FILES_PER_TASK = 32


def read_thumbnails(paths: Sequence[str]) -> ndarray:
    """[n, SIDE, SIDE], uint8. An unreadable image is black; whoever needs its pixels reports it."""
    return thumbnails_and_faults(paths)[0]


def thumbnails_and_faults(paths: Sequence[str]) -> tuple[ndarray, dict[int, str]]:
    """The thumbnails, and the error of each image that cannot be decoded."""
    thumbnails = np.zeros((len(paths), SIDE, SIDE), np.uint8)
    faults = {}

    def fill(images: Sequence[int]) -> int:
        for image in images:
            try:
                thumbnails[image] = _thumbnail(paths[image])
            except DataError as error:
                faults[image] = str(error)
        return len(images)

    tasks = batched(range(len(paths)), FILES_PER_TASK, strict=False)
    with progress_bar() as bar:
        task = bar.add_task("Reading images", total=len(paths), note="")
        for count in prefetched(fill, tasks, threads=CORES, ahead=2 * CORES):
            bar.advance(task, count)
    return thumbnails, dict(sorted(faults.items()))


def _thumbnail(path: str) -> ndarray:
    picture = read_image(path, long_side=1.5 * SIDE)
    grey = Image.fromarray(picture.pixels).convert("L")
    # A JPEG that is decoded at a fraction of its size ends in a partial row and column.
    width, height = picture.size
    reduction = round(max(width, height) / max(grey.size))
    area = (0, 0, min(width / reduction, grey.width), min(height / reduction, grey.height))
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR, area))


def shrink(thumbnails: ndarray, side: int) -> ndarray:
    """The means of a grid of `side` by `side` cells, in float32."""
    cell = SIDE // side
    rows = thumbnails.reshape(-1, side, cell, SIDE).sum(2, dtype=np.uint16)
    return rows.reshape(-1, side, side, cell).sum(3, dtype=np.float32) / cell**2
