"""Joining near-copies into groups."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from varifocal.console import progress_bar
from varifocal.data.copies.alignment import Overlay, Sample, align
from varifocal.data.copies.candidates import Candidates, find_candidates
from varifocal.data.copies.descriptors import is_flipped, transform_of
from varifocal.files import checksum
from varifocal.records import Split

MIN_AGREEING_CELLS = 0.6  # for one scene
MIN_DETAIL_CORRELATION = 0.75  # for pictures whose detail is in a few places
MIN_STILL_CORRELATION = 0.4  # the same, where each object has only shifted a little
TWO_OBJECTS = 4  # boxes, as those of both images count
FIXED_CAMERA_SHARE = 0.25  # a scene that holds more of the images is the task itself, and is told apart by its objects
MAX_FAILURES = 2  # of an image's candidates, best first, before the rest are passed over
MAX_FRAME_GAP = 30  # between the numbers in two frames' names
MAX_BOXES = 300  # of an image that are compared

ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-zA-Z]{20,}.*$")
_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)")

type Test = Callable[[int, int, int], bool]  # of two images, and the view in which they look alike


class Groups:
    """Disjoint sets of images. SciPy has this too, but takes longer to import than a small data set takes to group."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def root(self, image: int) -> int:
        parents = self._parents
        while parents[image] != image:
            parents[image] = parents[parents[image]]
            image = parents[image]
        return image

    def join(self, image: int, other: int) -> None:
        first, second = sorted((self.root(image), self.root(other)))
        self._parents[second] = first

    def separate(self, images: Sequence[int]) -> None:
        """Undo whole groups."""
        for image in images:
            self._parents[image] = image

    def roots(self) -> ndarray:
        return np.array([self.root(image) for image in range(len(self._parents))], np.int64)


def group_copies(split: Split, thumbnails: ndarray) -> ndarray:
    """For each image, the index of the first image in its group of near-copies."""
    judge = _Judge(split, thumbnails)
    images = name_order(split.paths)
    groups = Groups(len(split))
    _join_in_rounds(groups, images, thumbnails, judge.same_scene)

    scenes = groups.roots()
    for scene in np.flatnonzero(np.bincount(scenes) > FIXED_CAMERA_SHARE * len(split)):
        frames = images[scenes[images] == scene]
        groups.separate(frames.tolist())
        _join_in_rounds(groups, frames, thumbnails, judge.same_moment)

    _join_identical(groups, split, thumbnails)
    _join_by_source_name(groups, split.paths)
    return groups.roots()


def name_order(paths: Sequence[str]) -> ndarray:
    """The images in the order of their names, whatever their folder, with frame 9 before frame 10."""
    keys = [(*_frame_name(path), path) for path in paths]
    return np.array(sorted(range(len(paths)), key=keys.__getitem__), np.int64)


def _frame_name(path: str) -> tuple[str, int]:
    """The name without its last number, and that number, or -1."""
    name = os.path.splitext(ROBOFLOW_SUFFIX.sub("", os.path.basename(path)))[0]
    if numbered := _NUMBERED.fullmatch(name):
        return numbered[1] + numbered[3], int(numbered[2])
    return name, -1


def _join_in_rounds(groups: Groups, images: ndarray, thumbnails: ndarray, passes: Test) -> None:
    """An image's nearest neighbours may all be in its own group, so each round goes on with one image of each group."""
    while len(images) > 1:
        _join_passing(groups, images, find_candidates(thumbnails, images), passes)
        roots = groups.roots()
        distinct, first = np.unique(roots[images], return_index=True)
        if len(distinct) == len(images):
            return
        has_copies = np.bincount(roots)[distinct] > 1
        images = images[np.sort(first[has_copies])]


def _join_passing(groups: Groups, images: ndarray, candidates: Candidates, passes: Test) -> None:
    failures: dict[int, int] = defaultdict(int)
    pairs = zip(images[candidates.first].tolist(), images[candidates.second].tolist(), candidates.views.tolist())
    with progress_bar() as bar:
        task = bar.add_task("Grouping near-copies", total=len(candidates.first), note="")
        for first, second, view in pairs:
            bar.advance(task)
            if max(failures[first], failures[second]) >= MAX_FAILURES or groups.root(first) == groups.root(second):
                continue
            if passes(first, second, view):
                groups.join(first, second)
            else:
                failures[first] += 1
                failures[second] += 1


class _Judge:
    def __init__(self, split: Split, thumbnails: ndarray) -> None:
        self.split = split
        self.thumbnails = thumbnails

    def same_scene(self, first: int, second: int, view: int) -> bool:
        if not is_flipped(view) and self._same_view(first, second):
            return True
        overlay = self._overlay(first, second, view)
        if overlay is None:
            return False
        correlation, agreeing_cells = overlay.compare_detail()
        if agreeing_cells >= MIN_AGREEING_CELLS:
            return True
        if correlation < MIN_DETAIL_CORRELATION:
            return False
        # On a plain background, any lone object can be moved onto another of its shape.
        matched, changed = overlay.compare_objects()
        return not changed and (matched >= TWO_OBJECTS or overlay.is_unmoved())

    def same_moment(self, first: int, second: int, view: int) -> bool:
        """For two images of one scene: whether its objects are where they were."""
        overlay = self._overlay(first, second, view)
        if overlay is None:
            return False
        matched, changed = overlay.compare_objects()
        if self._are_neighbouring_frames(first, second):
            return changed <= matched
        return not changed

    def _same_view(self, first: int, second: int) -> bool:
        """Whether the camera stood still. Aligning would follow large objects that move, and lose the background."""
        overlay = Overlay(self._sample(first), self._sample(second), np.eye(3))
        correlation, agreeing_cells = overlay.compare_detail()
        if agreeing_cells >= MIN_AGREEING_CELLS:
            return True
        if correlation < MIN_STILL_CORRELATION:
            return False
        matched, changed = overlay.compare_objects()
        return not changed and matched >= TWO_OBJECTS

    def _are_neighbouring_frames(self, first: int, second: int) -> bool:
        name, number = _frame_name(self.split.paths[first])
        other_name, other_number = _frame_name(self.split.paths[second])
        return name == other_name and abs(number - other_number) <= MAX_FRAME_GAP

    def _overlay(self, first: int, second: int, view: int) -> Overlay | None:
        return align(self._sample(first), self._sample(second), transform_of(view))

    def _sample(self, image: int) -> Sample:
        rows = self.split.rows(image)
        size = np.maximum(self.split.sizes[image], 1)
        boxes = 2 * self.split.boxes[rows][:MAX_BOXES] / np.concatenate([size, size]) - 1
        return Sample(self.thumbnails[image], boxes, self.split.labels[rows][:MAX_BOXES])


def _join_identical(groups: Groups, split: Split, thumbnails: ndarray) -> None:
    """Pictures too plain to align, or with too many look-alikes.

    Equal thumbnails may hide objects too small to show, so the boxes or the files' bytes must be equal too.
    """
    by_thumbnail = defaultdict(list)
    for image, thumbnail in enumerate(thumbnails):
        if thumbnail.any():  # or it could not be read
            by_thumbnail[hash(thumbnail.tobytes())].append(image)
    for images in by_thumbnail.values():
        if len(images) == 1:
            continue
        first_with: dict[bytes | str, int] = {}
        for image in images:
            for contents in split.boxes[split.rows(image)].round().tobytes(), checksum(split.paths[image]):
                groups.join(image, first_with.setdefault(contents, image))


def _join_by_source_name(groups: Groups, paths: Sequence[str]) -> None:
    """Roboflow names each copy after its source, however much it has changed.

    Different sources can have one name too, so names count only in a data set where the pixels often bear them out.
    """
    by_source = defaultdict(list)
    for image, path in enumerate(paths):
        source, is_copy = ROBOFLOW_SUFFIX.subn("", path)
        if is_copy:
            by_source[source].append(image)
    families = [images for images in by_source.values() if len(images) > 1]
    confirmed = sum(len(set(map(groups.root, images))) < len(images) for images in families)
    if confirmed < 0.2 * len(families):
        return
    for first, *others in families:
        for other in others:
            groups.join(first, other)
