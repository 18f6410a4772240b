"""From labels as written to a split that can be trusted. Whatever is changed or dropped is reported."""

from functools import reduce
from operator import or_

import numpy as np
from numpy import ndarray

from varifocal.data.images import ORIENTATIONS, read_header
from varifocal.data.labels import Labels
from varifocal.records import DataError, Problem, Split

ROUNDING = 0.02  # pixels by which a box may overshoot without remark


def clean(labels: Labels, problems: list[Problem], *, needs_pictures: bool, as_written: bool) -> Split:
    """`labels` holds arrays, in pixels or fractions. With `as_written`, boxes are neither clipped nor merged."""
    order = np.sort(labels.images << 32 | np.arange(len(labels.images))) & 0xFFFFFFFF  # a fast, stable argsort
    images, classes, boxes, kinds = (
        c.take(order, 0) for c in (labels.images, labels.labels, labels.boxes, labels.kinds)
    )
    declared_areas = np.full(len(order), np.nan) if labels.areas is None else labels.areas[order]
    starts = np.searchsorted(images, np.arange(len(labels.paths) + 1))
    sizes, usable = np.nan_to_num(labels.sizes, posinf=0).clip(0, 1e9).round().astype(np.int64), np.array(labels.found)

    for image in np.flatnonzero(usable).tolist():
        rows = slice(starts[image], starts[image + 1])
        try:
            header = read_header(labels.paths[image])
            declared = tuple(sizes[image].tolist())
            if not labels.fractions and declared != header.size and min(declared) > 0:
                declared_areas[rows] /= np.prod(declared) / np.prod(header.size)
                if remark := _reframe(boxes[rows], declared, header.size, header.orientation):
                    problems.append(Problem("wrong image size", labels.paths[image], remark))
            sizes[image] = header.size
        except DataError as error:
            cause = str(error).removeprefix(f"{labels.paths[image]}: ")
            problems.append(Problem("unreadable image", labels.paths[image], f"left out: {cause}"))
            usable[image] = False
    if not needs_pictures:
        usable |= (sizes > 0).all(1) | (not labels.fractions)
    for image in np.flatnonzero(~usable & ~np.array(labels.found)).tolist():
        message = f"left out: {labels.sources[image]} names it, but it was not found"
        problems.append(Problem("missing image", labels.paths[image], message))

    keep = usable[images]

    def report(kind: str, faulty: ndarray, outcome: str) -> ndarray:
        rows = np.flatnonzero(faulty & keep)
        for image, first, count in zip(*np.unique(images[rows], return_index=True, return_counts=True)):
            box = ", ".join(f"{value:.6g}" for value in boxes[rows[first]])
            more = f" and {count - 1} more" if count > 1 else ""
            message = f"{outcome}: [{box}]{more} in {labels.paths[image]}"
            problems.append(Problem(kind, labels.sources[image], message, int(count)))
        return faulty

    limits = np.tile(np.where(sizes > 0, sizes, np.inf), 2).take(images, 0)
    with np.errstate(invalid="ignore", over="ignore"):
        if labels.fractions:
            boxes *= limits
        width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
        keep &= ~report("inverted box", (width < 0) | (height < 0), "dropped")
        keep &= ~report("empty box", ~((width > 0) & (height > 0) & np.isfinite(width * height)), "dropped")
        if not as_written:
            clipped = np.minimum(np.maximum(boxes, 0), limits)
            width, height = clipped[:, 2] - clipped[:, 0], clipped[:, 3] - clipped[:, 1]
            keep &= ~report("box outside its image", (width <= 0) | (height <= 0), "dropped")
            report("box partly outside its image", reduce(or_, (abs(clipped - boxes) > ROUNDING).T), "clipped")
            boxes = clipped
            keep &= ~report("duplicate box", _repeats(images, classes * 4 + kinds, boxes), "dropped")
        areas = np.where(declared_areas > 0, declared_areas, width * height)

    starts = np.searchsorted(images[keep], np.arange(len(labels.paths) + 1))
    columns = boxes.compress(keep, 0), classes[keep], kinds[keep], areas[keep]
    split = Split(labels.paths, labels.ids, sizes, starts, *columns, labels.categories)
    return split if usable.all() else split.subset(np.flatnonzero(usable))


def _reframe(boxes: ndarray, declared: tuple[int, ...], size: tuple[int, int], orientation: int) -> str | None:
    """Move boxes, in place, from the frame that their labels declare to the upright image's."""
    mirror_x, mirror_y, swap = ORIENTATIONS.get(orientation, (False, False, False))
    if swap and declared == size[::-1]:  # labelled as stored, by a tool that ignores EXIF
        if mirror_x:
            boxes[:, [0, 2]] = declared[0] - boxes[:, [2, 0]]
        if mirror_y:
            boxes[:, [1, 3]] = declared[1] - boxes[:, [3, 1]]
        boxes[:] = boxes[:, [1, 0, 3, 2]]
        return None
    mismatch = f"the labels are for {declared[0]}x{declared[1]}, but it is {size[0]}x{size[1]}"
    scale, reach = np.divide(size, declared), boxes[:, 2:].max(0, initial=0)
    fits_declared, fits_actual = ((reach <= np.add(frame, 1)).all() for frame in (declared, size))
    if declared == size[::-1] and not fits_actual:
        raise DataError(f"{mismatch}, and has no EXIF orientation to say which way it was turned")
    if fits_declared and (abs(scale[0] / scale[1] - 1) < 0.01 or not fits_actual):
        boxes *= np.tile(scale, 2)
        return f"boxes scaled: {mismatch}"
    return f"boxes taken as written: {mismatch}"


def _repeats(images: ndarray, classes: ndarray, boxes: ndarray) -> ndarray:
    """Which rows equal an earlier one. Sorting a hash leaves only a few to compare in full."""
    hashes = (
        sum(side * root for side, root in zip(boxes.T, np.sqrt([2, 3, 5, 7]))) + images * 1e5 * np.pi + classes * np.e
    )
    order = np.argsort(hashes)
    alike = np.flatnonzero(np.diff(hashes[order]) == 0)
    suspects = np.unique(np.concatenate([order[alike], order[alike + 1]]))
    rows = np.column_stack([images[suspects], classes[suspects], boxes[suspects]])
    repeats = np.zeros(len(images), bool)
    repeats[suspects] = True
    repeats[suspects[np.unique(rows, axis=0, return_index=True)[1]]] = False
    return repeats
