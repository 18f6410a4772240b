"""Choosing between labels in several formats, which is safe only if they say the same."""

import numpy as np

from varifocal.data.account import LAYOUT_FILE
from varifocal.data.names import key
from varifocal.data.reading import TITLES
from varifocal.overlaps import ious
from varifocal.records import ORDINARY, DataError, Dataset, Problem, Split

SAME_BOX = 0.7  # IoU; conversions round, and take boxes from polygons
SAME_CORNERS = 2  # pixels, which is much for a tiny box
STRAY_SHARE = 0.01  # of the images; so few differences are reported, but do not stop us

type Images = dict[str, tuple[Split, int]]


def choose(datasets: list[Dataset]) -> tuple[Dataset, list[Problem]]:
    """The one that states the splits and labels the most images, and where the others stray from it."""
    images = {dataset.format: _images(dataset) for dataset in datasets}
    labelled = {name: [path for path in each if _has_boxes(each, path)] for name, each in images.items()}
    best = max(datasets, key=lambda each: (bool(labelled[each.format]), _is_divided(each), len(labelled[each.format])))
    ours = images[best.format]
    problems = []
    for rival in datasets:
        if rival is best:
            continue
        theirs = images[rival.format]
        # Splits may leave images out on purpose.
        may_have_more = _is_divided(best) and not _is_divided(rival)
        differing = [path for path in labelled[rival.format] if path not in ours and not may_have_more]
        for path in labelled[rival.format]:
            if path in ours and not _agree(best, ours[path], rival, theirs[path]):
                differing.append(path)
        message = f"its {TITLES[best.format]} and {TITLES[rival.format]} labels differ"
        if len(differing) > STRAY_SHARE * len(labelled[best.format]):
            raise DataError(
                f"{best.root}: {message} for {len(differing)} images, such as {differing[0]}; choose with "
                f"--format {best.format} or --format {rival.format}, or in {LAYOUT_FILE}"
            )
        problems += [Problem("labels differ", path, f"{message}; the first are read") for path in differing]
    return best, problems


def _is_divided(dataset: Dataset) -> bool:
    return len(dataset.splits) > 1


def _images(dataset: Dataset) -> Images:
    """Only images that were found can be matched between formats."""
    splits = [split for split in dataset.splits.values() if split.has_pictures]
    return {path: (split, image) for split in splits for image, path in enumerate(split.paths)}


def _has_boxes(images: Images, path: str) -> bool:
    split, image = images[path]
    return bool(split.starts[image + 1] > split.starts[image])


def _agree(first: Dataset, first_image: tuple[Split, int], second: Dataset, second_image: tuple[Split, int]) -> bool:
    """Whether each ordinary box has its like on the other side. Conversions drop crowds and difficult boxes."""
    split, image = first_image
    other, other_image = second_image
    rows = split.rows(image)
    other_rows = other.rows(other_image)
    boxes = split.boxes[rows]
    other_boxes = other.boxes[other_rows]
    alike = ious(boxes, other_boxes) > SAME_BOX
    alike |= (abs(boxes[:, None] - other_boxes) <= SAME_CORNERS).all(2)
    if _are_named_alike(first.classes, second.classes):
        names = np.array([key(first.classes[label]) for label in split.labels[rows]], str)
        other_names = np.array([key(second.classes[label]) for label in other.labels[other_rows]], str)
        alike &= names[:, None] == other_names
    is_matched = alike.any(1) | (split.kinds[rows] != ORDINARY)
    is_other_matched = alike.any(0) | (other.kinds[other_rows] != ORDINARY)
    return bool(is_matched.all() and is_other_matched.all())


def _are_named_alike(first: list[str], second: list[str]) -> bool:
    """Numbers and the stand-in `object` cannot be compared with names."""
    return not any(classes == ["object"] or all(map(str.isdecimal, classes)) for classes in (first, second))
