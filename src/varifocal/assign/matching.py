"""What all assigners share: turning candidate matches into one object for each location.

An assigner returns `matched`, int64 of shape [B, N]: for each location, an index into the batch's objects, or
`BACKGROUND`, or `IGNORED`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.assign.truth import Truth

BACKGROUND = -1
IGNORED = -2
PAIRS_AT_ONCE = 2_000_000  # of an object and a location; this bounds memory


class Matches(NamedTuple):
    """Pairs of an object and a location that could predict it."""

    objects: Tensor  # indices into one chunk of the objects
    locations: Tensor
    quality: Tensor  # where objects compete for a location, the highest wins


def chunks(num_objects: int, num_locations: int) -> Iterator[slice]:
    step = max(1, PAIRS_AT_ONCE // max(num_locations, 1))
    for start in range(0, num_objects, step):
        yield slice(start, start + step)


def inside(points: Tensor, regions: Tensor) -> Tensor:
    """[len(regions), len(points)]: whether the point lies strictly inside the box."""
    x, y = points.T.contiguous()
    left, top, right, bottom = regions.T[:, :, None]
    return (x > left) & (x < right) & (y > top) & (y < bottom)


def resolve_matches(candidate_matches: Callable[[slice], Matches], truth: Truth, num_locations: int) -> Tensor:
    """Give each location to its best match, and on equality to the earlier object."""
    size = truth.batch_size * num_locations
    matched = truth.images.new_full((size,), BACKGROUND)
    best_quality = truth.boxes.new_full((size,), -torch.inf)
    for chunk in chunks(len(truth.boxes), num_locations):
        objects, locations, quality = candidate_matches(chunk)
        objects = objects + chunk.start
        flat_indices = truth.images[objects] * num_locations + locations
        beats_earlier_chunks = quality > best_quality[flat_indices]
        best_quality.scatter_reduce_(0, flat_indices, quality, "amax")
        wins = beats_earlier_chunks & (quality == best_quality[flat_indices])
        matched.scatter_reduce_(0, flat_indices[wins], objects[wins], "amin", include_self=False)
    return matched.view(truth.batch_size, num_locations)


def cover_all(matched: Tensor, anchors: Tensor, truth: Truth) -> Tensor:
    """Give each object that has no positive the location whose anchor suits it best.

    It may take one from another object, but never that object's last.
    """
    num_locations = matched.shape[1]
    flat = matched.view(-1)
    positives = (flat >= 0).nonzero()[:, 0]
    last_positive = torch.full_like(truth.images, -1).scatter_reduce_(0, flat[positives], positives, "amax")
    unmatched = (last_positive < 0).nonzero()[:, 0]
    if not len(unmatched):
        return matched

    taken = set(last_positive.tolist())
    num_choices = min(int(truth.images.bincount().max()), num_locations)  # enough to get past all that are taken
    new_matches: dict[int, int] = {}
    for chunk in chunks(len(unmatched), num_locations):
        objects = unmatched[chunk]
        best = _misfit(anchors, truth.boxes[objects]).topk(num_choices, largest=False).indices
        best = best + truth.images[objects, None] * num_locations
        for index, choices in zip(objects.tolist(), best.cpu().numpy()):
            free = next((int(choice) for choice in choices if choice not in taken), None)
            if free is not None:  # an image can have more objects than locations
                taken.add(free)
                new_matches[free] = index
    flat[flat.new_tensor(list(new_matches))] = flat.new_tensor(list(new_matches.values()))
    return matched


def _misfit(anchors: Tensor, objects: Tensor) -> Tensor:
    """[objects, anchors]: how far they differ in size and position. Unlike IoU, it also ranks disjoint pairs."""
    anchor_sizes = boxes.sizes(anchors)
    object_sizes = boxes.sizes(objects[:, None]).clamp(min=boxes.EPS)
    distance = (boxes.centres(anchors) - boxes.centres(objects[:, None])).abs()
    offset = distance / object_sizes.clamp(min=anchor_sizes.min() / 8)
    size_gap = (anchor_sizes.log() - object_sizes.log()).abs()
    return (size_gap + 2 * offset).sum(-1)


def ignore_crowds(matched: Tensor, points: Tensor, truth: Truth) -> Tensor:
    """Background inside a crowd becomes `IGNORED`."""
    for chunk in chunks(len(truth.crowds), len(points)):
        crowds, locations = inside(points, truth.crowds[chunk]).nonzero().T
        images = truth.crowd_images[chunk][crowds]
        current = matched[images, locations]
        matched[images, locations] = torch.where(current >= 0, current, IGNORED)
    return matched


def finish(matched: Tensor, anchors: Tensor, truth: Truth, cover: bool) -> Tensor:
    """The steps that follow every published rule."""
    if cover:
        matched = cover_all(matched, anchors, truth)
    if len(truth.crowds):
        matched = ignore_crowds(matched, boxes.centres(anchors), truth)
    return matched
