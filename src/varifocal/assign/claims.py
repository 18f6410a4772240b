"""What all assigners share: the batch's objects, and how their claims on locations are settled.

An assigner returns `matched`, int64 of shape [B, N]: for each location, an index into the batch's objects, or
`BACKGROUND`, or `IGNORED`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from varifocal import boxes

BACKGROUND, IGNORED = -1, -2
PAIRS_AT_ONCE = 2_000_000  # of an object and a location; this bounds memory


class Truth(NamedTuple):
    """The objects of a whole batch, image after image."""

    boxes: Tensor  # [M, 4]
    labels: Tensor  # [M]
    images: Tensor  # [M], each object's place in the batch
    extents: Tensor  # [B, 2], the (x, y) at which each image ends and the batch's padding begins
    crowds: Tensor  # [K, 4], regions that are neither object nor background
    crowd_images: Tensor  # [K]

    @classmethod
    def of(
        cls,
        boxes: Sequence[Tensor],
        labels: Sequence[Tensor],
        *,
        extents: Tensor | None = None,
        crowds: Sequence[Tensor] | None = None,
    ) -> Truth:
        """Join one `[n, 4]` tensor of boxes and one `[n]` tensor of labels per image."""
        if not boxes or [tuple(b.shape) for b in boxes] != [(len(each), 4) for each in labels]:
            raise ValueError("each image needs boxes of shape [n, 4] and labels of shape [n]")

        def joined(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            images = [torch.full((len(part),), i, device=part.device) for i, part in enumerate(parts)]
            return torch.cat(list(parts)).float(), torch.cat(images)

        corners, images = joined(boxes)
        extents = corners.new_full((len(boxes), 2), torch.inf) if extents is None else extents
        return cls(corners, torch.cat(list(labels)).long(), images, extents, *joined(crowds or [corners[:0]]))

    def to(self, device: torch.device | str) -> Truth:
        return Truth(*(tensor.to(device, non_blocking=True) for tensor in self))


# Given some objects, which of them claim which locations, and how strongly.
Claim = Callable[[slice], tuple[Tensor, Tensor, Tensor]]


def chunks(objects: int, locations: int) -> Iterator[slice]:
    step = max(1, PAIRS_AT_ONCE // max(locations, 1))
    return (slice(start, start + step) for start in range(0, objects, step))


def inside(points: Tensor, regions: Tensor) -> Tensor:
    """[len(regions), len(points)]: whether the point lies strictly inside the box."""
    x, y = points.T.contiguous()
    left, top, right, bottom = regions.T[:, :, None]
    return (x > left) & (x < right) & (y > top) & (y < bottom)


def settle(claim: Claim, truth: Truth, locations: int) -> Tensor:
    """Give each location to its strongest claim, and on equality to the earlier object."""
    count, size = len(truth.boxes), len(truth.extents) * locations
    matched = truth.images.new_full((size,), BACKGROUND)
    best = truth.boxes.new_full((size,), -torch.inf)
    for chunk in chunks(count, locations):
        objects, claimed, strength = claim(chunk)
        objects = objects + chunk.start
        places = truth.images[objects] * locations + claimed
        beats_earlier = strength > best[places]
        best.scatter_reduce_(0, places, strength, "amax")
        wins = beats_earlier & (strength == best[places])
        matched.scatter_reduce_(0, places[wins], objects[wins], "amin", include_self=False)
    return matched.view(len(truth.extents), locations)


def cover_all(matched: Tensor, anchors: Tensor, truth: Truth) -> Tensor:
    """Give each object that has no positive the location whose anchor suits it best.

    It may take one from another object, but never that object's last.
    """
    locations, flat = matched.shape[1], matched.view(-1)
    places = (flat >= 0).nonzero()[:, 0]
    held = torch.full_like(truth.images, -1).scatter_reduce_(0, flat[places], places, "amax")
    orphans = (held < 0).nonzero()[:, 0]
    if not len(orphans):
        return matched
    taken = set(held.tolist())
    choices = min(int(truth.images.bincount().max()), locations)  # enough to get past all that are taken
    points, log_sizes = boxes.centres(anchors), boxes.sizes(anchors).log()
    smallest = boxes.sizes(anchors).min()
    found: dict[int, int] = {}
    for chunk in chunks(len(orphans), locations):
        own = truth.boxes[orphans[chunk], None]
        sizes = boxes.sizes(own).clamp(min=boxes.EPS)
        offset = (points - boxes.centres(own)).abs() / sizes.clamp(min=smallest / 8)
        cost = ((log_sizes - sizes.log()).abs() + 2 * offset).sum(-1)
        ranked = cost.topk(choices, largest=False).indices + truth.images[orphans[chunk], None] * locations
        for orphan, wishes in zip(orphans[chunk].tolist(), ranked.cpu().numpy()):
            place = next((int(wish) for wish in wishes if wish not in taken), None)
            if place is not None:  # an image can have more objects than locations
                taken.add(place)
                found[place] = orphan
    flat[flat.new_tensor(list(found))] = flat.new_tensor(list(found.values()))
    return matched


def ignore_crowds(matched: Tensor, points: Tensor, truth: Truth) -> Tensor:
    for chunk in chunks(len(truth.crowds), len(points)):
        crowd, location = inside(points, truth.crowds[chunk]).nonzero().T
        image = truth.crowd_images[chunk][crowd]
        current = matched[image, location]
        matched[image, location] = torch.where(current >= 0, current, IGNORED)
    return matched


def finish(matched: Tensor, anchors: Tensor, truth: Truth, cover: bool) -> Tensor:
    if cover:
        matched = cover_all(matched, anchors, truth)
    return ignore_crowds(matched, boxes.centres(anchors), truth) if len(truth.crowds) else matched
