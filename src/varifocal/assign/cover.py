"""A positive for each object that its assigner left without one.

Such objects choose in turn, and each takes the free location whose anchor suits it best. It may take one from another
object, but never that object's last.
"""

import torch
from torch import Tensor

from varifocal import boxes
from varifocal.assign.matching import INDEX, chunks
from varifocal.assign.truth import Truth

ROUNDS = 4  # in which objects choose all at once, on a GPU


def cover_all(matched: Tensor, anchors: Tensor, truth: Truth) -> Tensor:
    if not len(truth.boxes):
        return matched
    flat = matched.view(-1)
    flat_indices = torch.arange(len(flat), dtype=INDEX, device=flat.device)
    last_positives = torch.full_like(truth.images, -1, dtype=INDEX)
    last_positives.scatter_reduce_(0, flat.clamp(min=0), flat_indices.where(flat >= 0, -1), "amax")
    if matched.is_cpu:
        return _choose_in_turn(matched, last_positives, anchors, truth)
    return _choose_at_once(matched, last_positives, anchors, truth)


def _choose_in_turn(matched: Tensor, last_positives: Tensor, anchors: Tensor, truth: Truth) -> Tensor:
    """It looks only at the few objects that need it, which a GPU could not list without a wait."""
    unmatched = (last_positives < 0).nonzero()[:, 0]
    if not len(unmatched):
        return matched

    num_locations = matched.shape[1]
    taken = set(last_positives.tolist())
    num_choices = min(int(truth.images.bincount().max()), num_locations)  # enough to get past all that are taken
    new_matches: dict[int, int] = {}
    for chunk in chunks(unmatched, num_locations):
        objects = unmatched[chunk]
        best = _misfit(anchors, truth.boxes[objects]).topk(num_choices, largest=False).indices
        best = best + truth.images[objects, None] * num_locations
        for index, choices in zip(objects.tolist(), best.numpy()):
            free = next((int(choice) for choice in choices if choice not in taken), None)
            if free is not None:  # an image can have more objects than locations
                taken.add(free)
                new_matches[free] = index
    matched.view(-1)[matched.new_tensor(list(new_matches))] = matched.new_tensor(list(new_matches.values()))
    return matched


def _choose_at_once(matched: Tensor, last_positives: Tensor, anchors: Tensor, truth: Truth) -> Tensor:
    """In each round, all choose among the locations that no earlier object holds, and the earliest keeps its choice.

    That comes to the same as choosing in turn, unless more than `ROUNDS` objects push each other on. Those still
    without a location then choose from separate shares of the free ones, so that none can fail.
    """
    num_locations = matched.shape[1]
    nobody = len(truth.boxes)
    all_objects = torch.arange(nobody, dtype=INDEX, device=matched.device)
    is_unmatched = last_positives < 0
    holders = torch.full_like(matched, nobody, dtype=INDEX)
    flat_holders = holders.view(-1)
    keepers = torch.where(is_unmatched, nobody, -1).to(INDEX)  # -1 comes before every object that chooses
    flat_holders.scatter_reduce_(0, last_positives.clamp(min=0).long(), keepers, "amin")

    for chunk in chunks(truth.boxes, num_locations):
        images = truth.images[chunk]
        image_starts = images * num_locations
        choosers = all_objects[chunk].where(is_unmatched[chunk], nobody)
        misfit = _misfit(anchors, truth.boxes[chunk])
        for _ in range(ROUNDS):
            misfit.masked_fill_(holders[images] < choosers[:, None], torch.inf)
            choices = image_starts + misfit.argmin(1)
            flat_holders.scatter_reduce_(0, choices, choosers, "amin")

        left_over = is_unmatched[chunk] & (flat_holders[choices] != choosers)
        in_share = _shares(holders == nobody, images, left_over)
        choices = image_starts + misfit.masked_fill_(~in_share, torch.inf).argmin(1)
        flat_holders.scatter_reduce_(0, choices, choosers.where(left_over & in_share.any(1), nobody), "amin")
    return torch.where((holders >= 0) & (holders < nobody), holders, matched)


def _shares(is_free: Tensor, images: Tensor, takes_part: Tensor) -> Tensor:
    """[objects, N]: each image's free locations, dealt out in turn to those of its objects that take part."""
    counts = images.new_zeros(len(is_free), dtype=INDEX).index_add_(0, images, takes_part.to(INDEX)).clamp(min=1)
    location_turns = (is_free.cumsum(1) % counts[:, None]).where(is_free, -1)
    object_turns = takes_part.cumsum(0) % counts[images]
    return location_turns[images] == object_turns[:, None]


def _misfit(anchors: Tensor, objects: Tensor) -> Tensor:
    """[objects, anchors]: how far they differ in size and position. Unlike IoU, it also ranks disjoint pairs."""
    # x and y go on the first axis, as a CPU is slow along a last axis of two.
    anchor_sizes = boxes.sizes(anchors).T.contiguous()[:, None]
    anchor_centres = boxes.centres(anchors).T.contiguous()[:, None]
    object_sizes = boxes.sizes(objects).T[:, :, None].clamp(min=boxes.EPS)
    object_centres = boxes.centres(objects).T[:, :, None]
    offset = (anchor_centres - object_centres).abs_() / object_sizes.clamp(min=anchor_sizes.min() / 8)
    size_gap = (anchor_sizes.log() - object_sizes.log()).abs_()
    return size_gap.add_(offset, alpha=2).sum(0)
