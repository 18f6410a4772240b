"""Detections as a data set for a person to correct, with the most doubtful images first."""

import html
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image

from varifocal.data.conversion import LabelledImage, write_dataset
from varifocal.detections import Detections
from varifocal.inference.filters import Filters
from varifocal.inference.outputs import Item, as_text

REVIEW = "review.html"
NEAR_MISS = 0.5  # a detection under its threshold adds to the doubt from this share of the threshold
EMPTY_DOUBT = 0.5  # an image with no box may be empty, or of a kind that the model is blind to

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Images to review</title>
<style>body {{ font-family: sans-serif }} td, th {{ padding: .2em 1em; text-align: left }}</style>
<h1>Images to review</h1>
<p>A model made these labels. Doubt is about the number of boxes that you will have to add or remove.</p>
<table>
<tr><th>Image<th>Doubt<th>Boxes<th>Source
{rows}
</table>
"""


class Review(NamedTuple):
    image: str  # the copy in the data set, relative to its folder
    source: str
    doubt: float
    boxes: int


class _Labelled(NamedTuple):
    image: LabelledImage
    source: str
    doubt: float


class Prelabels:
    """Run the model with `loose`, and pass each result through `add`. Frames and pages wait in `scratch`."""

    def __init__(self, filters: Filters, scratch: Path) -> None:
        self.filters = filters
        self.scratch = scratch
        unfiltered = Filters.of(filters.metadata, max_detections=filters.needed)
        self.loose = replace(unfiltered, thresholds=filters.thresholds * NEAR_MISS)
        self.images: list[_Labelled] = []

    def add(self, item: Item, candidates: Detections) -> Detections:
        """Returns those that the caller's own filters keep."""
        found = self.filters.cap(self.filters.select(candidates))
        path = item.path
        source = item.path
        if item.picture:
            path = str(self.scratch / f"{item.stem}.jpg")
            source = f"{item.path}, frame {item.frame}"
            Image.fromarray(item.picture.pixels).save(path, quality=95)
        image = LabelledImage(path, found.image_size, found.boxes, found.labels)
        self.images.append(_Labelled(image, source, self._doubt(found, candidates)))
        return found

    def _doubt(self, found: Detections, candidates: Detections) -> float:
        """The expected number of kept boxes that are wrong, and of dropped ones that are right."""
        is_dropped = candidates.scores < self.filters.thresholds[candidates.labels]
        near_misses = candidates[is_dropped & self.filters.wanted[candidates.labels]]
        doubt = float((1 - _chances(found)).sum() + _chances(near_misses).sum())
        if not len(found):
            doubt += EMPTY_DOUBT
        return doubt

    def write(self, out: Path, format: str) -> list[Review]:
        ranked = sorted(self.images, key=lambda each: -each.doubt)
        copies = write_dataset(out, [each.image for each in ranked], self.filters.metadata.classes, format=format)
        return [Review(copy, each.source, each.doubt, len(each.image.boxes)) for copy, each in zip(copies, ranked)]


def _chances(found: Detections) -> np.ndarray:
    return np.where(np.isnan(found.probabilities), found.scores, found.probabilities)


def review_page(reviews: list[Review]) -> str:
    rows = []
    for review in reviews:
        image = as_text(review.image)
        link = f'<a href="{quote(image)}">{html.escape(image)}</a>'
        rows.append(f"<tr><td>{link}<td>{review.doubt:.2f}<td>{review.boxes}<td>{html.escape(as_text(review.source))}")
    return _PAGE.format(rows="\n".join(rows))
