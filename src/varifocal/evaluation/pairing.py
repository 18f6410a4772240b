"""Putting a user's results in the terms of one split, and refusing those that would give a wrong figure."""

import numpy as np
from numpy import ndarray

from varifocal.console import say
from varifocal.data.names import listed
from varifocal.evaluation.image_names import ImageFinder
from varifocal.evaluation.matching import match
from varifocal.evaluation.results import Results
from varifocal.evaluation.scored import Scored
from varifocal.records import DataError, Dataset, Split

UNKNOWN = -1
MIN_EVIDENCE = 3  # images or objects, before results are held to be of another split or numbering
NEARLY_ALL = 0.8


def pair_with_labels(results: Results, dataset: Dataset, name: str, split: Split) -> tuple[list[str], Scored]:
    """The classes, with those that only the results have at the end, and the detections."""
    try:
        images = _find_images(results, dataset, name, split)
        _check_boxes(results, split, images)
        classes, labels = _find_classes(results, dataset, split)
        found = results.found._replace(images=images[results.found.images], labels=labels[results.found.labels])
        found = found.where(found.labels != UNKNOWN).sorted()
        if not (results.has_class_names or _has_ids(dataset)):
            _check_numbering(split, classes, found)
    except DataError as error:
        raise DataError(f"{results.source}: {error}") from None
    if left_out := len(split) - len(np.unique(images)):
        say(f"{left_out} of {len(split)} images have no result, and count as images where nothing was found")
    return classes, found


def merge_classes(labelled: list[str], detected: list[str]) -> tuple[list[str], ndarray]:
    """The data's classes and then the other detected ones, and the place there of each detected class."""
    classes = list(dict.fromkeys([*labelled, *detected]))
    label_of = {name: label for label, name in enumerate(classes)}
    return classes, np.array([label_of[name] for name in detected], np.int64)


def _has_ids(dataset: Dataset) -> bool:
    return dataset.format == "coco"


def _find_images(results: Results, dataset: Dataset, name: str, split: Split) -> ndarray:
    """Splits often repeat each other's file names and ids, so the boxes must bear the choice of split out."""
    images = ImageFinder(split, has_ids=_has_ids(dataset)).find(results.images)
    strangers = [str(reference) for reference, image in zip(results.images, images) if image is None]
    fits = {other: _fit(results, dataset, part) for other, part in dataset.splits.items() if part is not split}
    rival = max(fits, key=fits.__getitem__, default=None)
    if strangers:
        hint = f"; {rival} has them all, so try --split {rival}" if rival and fits[rival] >= 0 else ""
        raise DataError(f"there are results for images that are not in this split: {listed(strangers)}{hint}")
    places = np.array(images, np.int64)
    if rival and fits[rival] >= 2 * _hits(results.found, places, split) + MIN_EVIDENCE:
        raise DataError(
            f"{name} and {rival} both have images of these names, but the boxes fit {rival}; try --split {rival}"
        )
    return places


def _fit(results: Results, dataset: Dataset, split: Split) -> int:
    """As `_hits`, or -1 unless the split has all the images."""
    try:
        images = ImageFinder(split, has_ids=_has_ids(dataset)).find(results.images)
    except DataError:
        return -1
    if None in images:
        return -1
    return _hits(results.found, np.array(images, np.int64), split)


def _hits(found: Scored, images: ndarray, split: Split) -> int:
    """The number of images whose best detection lies on a labelled box."""
    best_scores = np.full(len(images), -np.inf)
    np.maximum.at(best_scores, found.images, found.scores)
    best = found.where(found.scores == best_scores[found.images])
    best = best._replace(images=images[best.images])
    return len(np.unique(best.images[match(split, best, any_class=True) >= 0]))


def _check_boxes(results: Results, split: Split, images: ndarray) -> None:
    if 0 < results.found.boxes.max(initial=0) < 2 < np.median(split.boxes[:, 2:]):
        raise DataError("the boxes seem to be fractions of the image; give them in pixels")
    for reference, size, labelled_size in zip(results.images, results.image_sizes, split.sizes[images]):
        if size.all() and labelled_size.all() and np.abs(size - labelled_size).max() > 1:
            sizes = [f"{width:g}x{height:g}" for width, height in (size, labelled_size)]
            raise DataError(f"{reference} was seen at {sizes[0]} pixels, but is labelled at {sizes[1]}")


def _find_classes(results: Results, dataset: Dataset, split: Split) -> tuple[list[str], ndarray]:
    categories = list(map(str, results.categories))
    if results.has_class_names:
        classes, labels = merge_classes(dataset.classes, categories)
        unknown = classes[len(dataset.classes) :]
        if unknown and len(unknown) == len(categories):
            raise DataError(f"none of the classes ({listed(unknown)}) is the data's ({listed(dataset.classes)})")
        if unknown:
            say(f"the data has no class {listed(unknown)}, so those results do not count towards AP")
        return classes, labels

    label_of = {str(category): label for category, label in split.categories.items()}
    if unknown := [category for category in categories if category not in label_of]:
        # Without ids of the data's own, one number out of range means that the rest are not to be trusted.
        if len(unknown) == len(categories) or not _has_ids(dataset):
            raise DataError(
                f"the category ids {listed(unknown)} are not among the data's ({listed(list(label_of))}); "
                "give each result a category_name"
            )
        say(f"ignored the results for category ids that the data does not have: {listed(unknown)}")
    return dataset.classes, np.array([label_of.get(category, UNKNOWN) for category in categories], np.int64)


def _check_numbering(split: Split, classes: list[str], found: Scored) -> None:
    """Only COCO labels give their classes ids. For others, make sure that no number stands for another class."""
    matches = match(split, found, any_class=True)
    detected = found.labels[matches >= 0]
    labelled = split.labels[matches[matches >= 0]]
    pairs, counts = np.unique(np.column_stack([detected, labelled]), axis=0, return_counts=True)
    totals = np.maximum(np.bincount(detected)[pairs[:, 0]], np.bincount(labelled)[pairs[:, 1]])
    is_swapped = (pairs[:, 0] != pairs[:, 1]) & (counts >= np.maximum(NEARLY_ALL * totals, MIN_EVIDENCE))
    if is_swapped.any():
        label, other = pairs[np.argmax(counts * is_swapped)]
        raise DataError(
            f"category {label + 1} is {classes[label]!r} in this data, but its boxes lie on {classes[other]!r}; "
            "give each result a category_name, or number the classes from 1 in the order that `check` lists them"
        )
