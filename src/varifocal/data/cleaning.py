"""From labels as written to a split that can be trusted. Whatever is changed or dropped is reported."""

from functools import reduce
from operator import or_

import numpy as np
from numpy import ndarray

from varifocal.data.account import Account
from varifocal.data.images import ORIENTATIONS, Header, read_header
from varifocal.data.labels import Labels
from varifocal.records import DataError, Problem, Split

ROUNDING = 0.02  # pixels by which a box may overshoot without remark


def clean(labels: Labels, account: Account, *, needs_pictures: bool, as_written: bool) -> Split:
    """`labels` holds arrays, in pixels or fractions. With `as_written`, boxes are neither clipped nor merged."""
    order = np.sort(labels.images << 32 | np.arange(len(labels.images))) & 0xFFFFFFFF  # a fast, stable argsort
    images = labels.images[order]
    classes = labels.labels[order]
    kinds = labels.kinds[order]
    boxes = labels.boxes.take(order, 0)
    declared_areas = np.full(len(order), np.nan) if labels.areas is None else labels.areas[order]
    keep = np.ones(len(order), bool)

    def report(kind: str, faulty: ndarray, outcome: str) -> ndarray:
        rows = np.flatnonzero(faulty & keep)
        for image, first, count in zip(*np.unique(images[rows], return_index=True, return_counts=True)):
            box = ", ".join(f"{value:.6g}" for value in boxes[rows[first]])
            more = f" and {count - 1} more" if count > 1 else ""
            message = f"{outcome}: [{box}]{more} in {labels.paths[image]}"
            account.problems.append(Problem(kind, labels.sources[image], message, int(count)))
        return faulty

    inverted = (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])
    report("inverted box", inverted, "corners put in order")
    boxes[inverted] = np.sort(boxes[inverted].reshape(-1, 2, 2), axis=1).reshape(-1, 4)

    sizes, usable = _measure_images(labels, images, boxes, declared_areas, account, needs_pictures)
    keep &= usable[images]
    limits = np.tile(np.where(sizes > 0, sizes, np.inf), 2).take(images, 0)
    with np.errstate(invalid="ignore", over="ignore"):
        if labels.fractions:
            boxes *= limits
        areas, has_area = _areas(boxes)
        keep &= ~report("empty box", ~(has_area & np.isfinite(areas)), "dropped")
        if not as_written:
            clipped = np.minimum(np.maximum(boxes, 0), limits, out=limits)
            areas, has_area = _areas(clipped)
            keep &= ~report("box outside its image", ~has_area, "dropped")
            report("box partly outside its image", reduce(or_, (abs(clipped - boxes) > ROUNDING).T), "clipped")
            boxes = clipped
            keep &= ~report("duplicate box", repeats(images, classes, kinds, boxes), "dropped")
        areas = np.where(declared_areas > 0, declared_areas, areas)

    if not keep.all():
        images, boxes, classes, kinds, areas = (each[keep] for each in (images, boxes, classes, kinds, areas))
    starts = np.searchsorted(images, np.arange(len(labels.paths) + 1))
    split = Split(labels.paths, labels.ids, sizes, starts, boxes, classes, kinds, areas, labels.categories)
    return split if usable.all() else split.subset(np.flatnonzero(usable))


def _areas(boxes: ndarray) -> tuple[ndarray, ndarray]:
    """Each box's area, and whether both its sides are positive."""
    width = boxes[:, 2] - boxes[:, 0]
    height = boxes[:, 3] - boxes[:, 1]
    return width * height, (width > 0) & (height > 0)


def _measure_images(
    labels: Labels, images: ndarray, boxes: ndarray, areas: ndarray, account: Account, needs_pictures: bool
) -> tuple[ndarray, ndarray]:
    """Each image's true size, and whether it can be used. `boxes` and `areas` are brought to that size in place."""
    sizes = np.nan_to_num(labels.sizes, posinf=0).clip(0, 1e9).round().astype(np.int64)
    found = np.array(labels.found, bool)
    usable = found.copy()
    starts = np.searchsorted(images, np.arange(len(labels.paths) + 1)) if found.any() else np.zeros(0)
    for image in np.flatnonzero(found).tolist():
        path = labels.paths[image]
        try:
            header = read_header(path)
            declared = tuple(sizes[image].tolist())
            if not labels.fractions and declared != header.size and min(declared) > 0:
                rows = slice(starts[image], starts[image + 1])
                areas[rows] /= np.prod(declared) / np.prod(header.size)
                if remark := _reframe(boxes[rows], declared, header):
                    account.problems.append(Problem("wrong image size", path, remark))
            sizes[image] = header.size
            _count_unused_layers(path, header, account)
        except DataError as error:
            cause = str(error).removeprefix(f"{path}: ")
            account.problems.append(Problem("unreadable image", path, f"left out: {cause}"))
            usable[image] = False
    if not needs_pictures:
        usable |= (sizes > 0).all(1) | (not labels.fractions)
    for image in np.flatnonzero(~usable).tolist():
        path = labels.paths[image]
        account.count("image", path, "it cannot be read" if found[image] else "it was not found", used=False)
        if not found[image]:
            message = f"left out: {labels.sources[image]} names it, but it was not found"
            account.problems.append(Problem("missing image", path, message))
    return sizes, usable


def _count_unused_layers(path: str, header: Header, account: Account) -> None:
    if header.pages > 1:
        account.count("page", path, "labels are for an image's first page or frame", header.pages - 1, used=False)
    if header.bands > 3:
        account.count("band", path, "a model sees an image's first three bands", header.bands - 3, used=False)
        account.note("some images have more than three bands, of which the first three are used")


def _reframe(boxes: ndarray, declared: tuple[int, ...], header: Header) -> str | None:
    """Move boxes, in place, from the frame that their labels declare to the upright image's."""
    size = header.size
    mirror_x, mirror_y, swap = ORIENTATIONS.get(header.orientation, (False, False, False))
    if swap and declared == size[::-1]:  # labelled as stored, by a tool that ignores EXIF
        if mirror_x:
            boxes[:, [0, 2]] = declared[0] - boxes[:, [2, 0]]
        if mirror_y:
            boxes[:, [1, 3]] = declared[1] - boxes[:, [3, 1]]
        boxes[:] = boxes[:, [1, 0, 3, 2]]
        return None
    mismatch = f"the labels are for {declared[0]}x{declared[1]}, but it is {size[0]}x{size[1]}"
    scale = np.divide(size, declared)
    reach = boxes[:, 2:].max(0, initial=0)
    fits_declared = (reach <= np.add(declared, 1)).all()
    fits_actual = (reach <= np.add(size, 1)).all()
    if declared == size[::-1] and not fits_actual:
        raise DataError(f"{mismatch}, and has no EXIF orientation to say which way it was turned")
    has_same_shape = abs(scale[0] / scale[1] - 1) < 0.01
    if fits_declared and (has_same_shape or not fits_actual):
        boxes *= np.tile(scale, 2)
        return f"boxes scaled: {mismatch}"
    return f"boxes taken as written: {mismatch}"


def repeats(images: ndarray, classes: ndarray, kinds: ndarray, boxes: ndarray) -> ndarray:
    """Which rows equal an earlier one. Sorting a hash leaves only a few to compare in full."""
    hashes = images * (1e5 * np.pi) + classes * np.e
    for side, root in zip(boxes.T, np.sqrt([2, 3, 5, 7])):
        hashes += side * root
    in_order = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, in_order[1:][in_order[1:] == in_order[:-1]]))
    rows = np.column_stack([images[suspects], classes[suspects], kinds[suspects], boxes[suspects]])
    is_repeat = np.zeros(len(images), bool)
    is_repeat[suspects] = True
    is_repeat[suspects[np.unique(rows, axis=0, return_index=True)[1]]] = False
    return is_repeat
