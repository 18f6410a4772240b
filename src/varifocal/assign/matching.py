"""What all assigners share: turning candidate matches into one object for each location.

An assigner returns `matched`, int64 of shape [B, N]: for each location, an index into the batch's objects, or
`BACKGROUND`, or `IGNORED`. On a GPU no shape depends on a value, so the host never waits.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.assign.truth import Truth

BACKGROUND = -1
IGNORED = -2
PAIRS_AT_ONCE = 500_000  # of an object and a location; this bounds memory, and suits a CPU's cache
GPU_CHUNK_FACTOR = 16  # there, each operator has a fixed cost
INDEX = torch.int32  # for `scatter_reduce` and `index_add`, which many Macs cannot do in int64


class Matches(NamedTuple):
    """Pairs of an object and a location that could predict it. The three broadcast to one shape."""

    objects: Tensor  # indices into one chunk of the objects
    locations: Tensor
    quality: Tensor  # where objects compete for a location, the highest wins; -inf is no match


def chunks(objects: Tensor, num_locations: int) -> Iterator[slice]:
    pairs = PAIRS_AT_ONCE if objects.is_cpu else PAIRS_AT_ONCE * GPU_CHUNK_FACTOR
    step = max(1, pairs // max(num_locations, 1))
    for start in range(0, len(objects), step):
        yield slice(start, start + step)


def pairs_to_check(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Row and column indices that take in all of a mask's true places, and may take in others.

    A CPU saves work by listing just those. A GPU would make the host wait for their number, so it takes all.
    """
    if mask.is_cpu:
        rows, columns = mask.nonzero().T
        return rows, columns
    return row_indices(mask), torch.arange(mask.shape[1], device=mask.device)


def row_indices(values: Tensor) -> Tensor:
    """[len(values), 1]"""
    return torch.arange(len(values), device=values.device)[:, None]


def inside(points: Tensor, regions: Tensor) -> Tensor:
    """[len(regions), len(points)]: whether the point lies strictly inside the box."""
    x, y = points.T.contiguous()
    left, top, right, bottom = regions.T[:, :, None]
    return (x > left) & (x < right) & (y > top) & (y < bottom)


def iou_table(true_boxes: Tensor, sides: Tensor) -> Tensor:
    """[len(true_boxes), N]: each object's IoU with N boxes, whose `sides` are [4, N] or [4, len(true_boxes), N].

    It works by coordinate and in place, which at this size is several times faster than `boxes.iou`.
    """
    left, top, right, bottom = sides
    x1, y1, x2, y2 = true_boxes.T[:, :, None]
    overlap = torch.minimum(right, x2).sub_(torch.maximum(left, x1)).clamp_(min=0)
    overlap *= torch.minimum(bottom, y2).sub_(torch.maximum(top, y1)).clamp_(min=0)
    union = ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)).sub_(overlap)
    return overlap.div_(union.clamp_(min=boxes.EPS))


def resolve_matches(candidate_matches: Callable[[slice], Matches], truth: Truth, num_locations: int) -> Tensor:
    """Give each location to its best match, and on equality to the earlier object."""
    size = truth.batch_size * num_locations
    nobody = len(truth.boxes)
    matched = truth.images.new_full((size,), BACKGROUND, dtype=INDEX)
    best_quality = truth.boxes.new_full((size,), -torch.inf)
    for chunk in chunks(truth.boxes, num_locations):
        objects, locations, quality = (part.flatten() for part in torch.broadcast_tensors(*candidate_matches(chunk)))
        objects = objects + chunk.start
        flat_indices = truth.images[objects] * num_locations + locations
        beats_earlier_chunks = quality > best_quality[flat_indices]
        best_quality.scatter_reduce_(0, flat_indices, quality, "amax")
        wins = beats_earlier_chunks & (quality == best_quality[flat_indices])
        winners = torch.full_like(matched, nobody)
        winners.scatter_reduce_(0, flat_indices, objects.to(INDEX).where(wins, nobody), "amin")
        matched = winners.where(winners < nobody, matched)
    return matched.long().view(truth.batch_size, num_locations)


def ignore_crowds(matched: Tensor, points: Tensor, truth: Truth) -> Tensor:
    """Background inside a crowd becomes `IGNORED`."""
    if not len(truth.crowds):
        return matched
    num_crowds = torch.zeros_like(matched, dtype=torch.float32)
    for chunk in chunks(truth.crowds, len(points)):
        num_crowds.index_add_(0, truth.crowd_images[chunk], inside(points, truth.crowds[chunk]).float())
    return matched.masked_fill_((num_crowds > 0) & (matched < 0), IGNORED)
