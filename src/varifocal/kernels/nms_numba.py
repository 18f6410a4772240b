"""Non-maximum suppression on the CPU. `groups` numbers the classes from 0, and is empty if there are none."""

from functools import partial

import numpy as np
from numpy import ndarray

from varifocal.kernels.jit import cpu_inline, cpu_kernel

CHUNK = 64  # kept boxes tested between chances to stop early


def by_falling_score(scores: ndarray) -> ndarray:
    """Indices from best to worst: the lowest index wins a tie, and NaN comes last."""
    if scores.dtype != np.float32:
        return np.argsort(-scores, kind="stable")
    keys = _sort_keys(scores)
    keys.sort()  # a vectorised sort of plain integers, several times faster than a stable argsort
    keys &= 0xFFFFFFFF
    return keys


@cpu_kernel
def _sort_keys(scores: ndarray) -> ndarray:
    keys = np.empty(scores.size, np.int64)
    for i in range(scores.size):
        bits = np.int64(np.float32(scores[i]).view(np.int32))
        size = bits & 0x7FFFFFFF
        rank = size if bits < 0 else -size
        if scores[i] != scores[i]:
            rank = np.int64(0x7FFFFFFF)
        keys[i] = rank << 32 | i
    return keys


@partial(cpu_inline, fastmath=())
def _iou(box: tuple, x1: float, y1: float, x2: float, y2: float) -> float:
    """In torchvision's order of operations, so that a box on the threshold falls on the same side."""
    left, top, right, bottom = box
    zero = np.float32(0)
    overlap = max(min(right, x2) - max(left, x1), zero) * max(min(bottom, y2) - max(top, y1), zero)
    return overlap / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - overlap)


@cpu_kernel
def greedy(
    boxes: ndarray,
    order: ndarray,
    groups: ndarray,
    group_sizes: ndarray,
    threshold: float,
    limit: int,
    winners: ndarray,
) -> ndarray:
    """Keep up to `limit` boxes, in `order`, each tested against the kept boxes of its own group only.

    Unless `winners` is empty, each suppressed box's entry in it becomes the first box that suppressed it.
    """
    count = order.size
    starts = np.empty(group_sizes.size, np.int64)
    ends = np.empty(group_sizes.size, np.int64)
    slots = 0
    for group in range(group_sizes.size):
        starts[group] = ends[group] = slots
        slots += (min(group_sizes[group], limit) + CHUNK - 1) // CHUNK * CHUNK
    # One array per coordinate, padded with NaN to whole chunks, so that the test vectorises.
    sides = np.empty((4, slots), boxes.dtype)
    x1, y1, x2, y2 = sides[0], sides[1], sides[2], sides[3]
    kept = np.empty(min(count, limit), np.int64)
    owners = np.empty(slots, np.int64)
    total = 0
    for index in order:
        if total == limit:
            break
        group = groups[index] if groups.size else 0
        box = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        suppressed = False
        for chunk in range(starts[group], ends[group], CHUNK):
            for offset in range(CHUNK):
                i = np.uint64(chunk + offset)
                suppressed |= _iou(box, x1[i], y1[i], x2[i], y2[i]) > threshold
            if suppressed:
                for slot in range(chunk, chunk + CHUNK if winners.size else 0):
                    if _iou(box, x1[slot], y1[slot], x2[slot], y2[slot]) > threshold:
                        winners[index] = owners[slot]
                        break
                break
        if not suppressed:
            slot = ends[group]
            if slot % CHUNK == 0:
                for spare in range(slot, slot + CHUNK):
                    x1[spare] = y1[spare] = x2[spare] = y2[spare] = np.nan
            x1[slot], y1[slot], x2[slot], y2[slot] = box
            ends[group] += 1
            kept[total] = owners[slot] = index
            total += 1
    return kept[:total]


@cpu_kernel
def best_of_each_winner(scores: ndarray, winners: ndarray) -> ndarray:
    """For each box, the index of the best score among itself and the boxes that it suppressed. NaN is the worst."""
    best = np.arange(scores.size)
    for index, winner in enumerate(winners):
        so_far = scores[best[winner]]
        if scores[index] > so_far or so_far != so_far:
            best[winner] = index
    return best


@cpu_kernel
def soft(
    boxes: ndarray, given: ndarray, gaussian: bool, threshold: float, sigma: float, floor: float, limit: int
) -> tuple[ndarray, ndarray]:
    """Soft-NMS within one class: the indices in the order emitted, and the factors on their `given` scores."""
    scores = given.copy()
    decay = np.ones_like(given)
    waiting = np.empty(scores.size, np.int64)
    count = 0
    for i in range(scores.size):
        if scores[i] >= floor:
            waiting[count] = i
            count += 1
    kept = np.empty(min(count, limit), np.int64)
    total = 0
    while count and total < limit:
        best = waiting[0]
        for i in waiting[:count]:
            if scores[i] > scores[best]:
                best = i
        kept[total] = best
        total += 1
        box = boxes[best, 0], boxes[best, 1], boxes[best, 2], boxes[best, 3]
        candidates = waiting[:count]
        count = 0
        for i in candidates:
            if i == best:
                continue
            overlap = _iou(box, boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3])
            if gaussian and overlap > 0:
                decay[i] *= np.exp(-overlap * overlap / sigma)
                scores[i] = given[i] * decay[i]
            elif not gaussian and overlap >= threshold:
                decay[i] *= 1 - overlap
                scores[i] = given[i] * decay[i]
            if scores[i] >= floor:
                waiting[count] = i
                count += 1
    return kept[:total], decay[kept[:total]]


@cpu_kernel
def voted(boxes: ndarray, scores: ndarray, labels: ndarray, kept: ndarray, min_iou: float, share: float) -> ndarray:
    """Each kept box as the mean of its class, weighted by (IoU - `min_iou`) * (score - `share` of its own score)."""
    means = np.zeros((kept.size, 4))
    weights = np.empty(scores.size, scores.dtype)
    sides = boxes.T.copy()
    near = np.float32(min_iou)
    x1, y1, x2, y2 = sides[0], sides[1], sides[2], sides[3]
    for row in range(kept.size):
        index = kept[row]
        box = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        label = labels[index]
        bar = np.float32(share) * scores[index]
        total = 0.0
        for i in range(scores.size):  # apart from the sums, so that it vectorises
            lead = (scores[i] - bar) * np.float32((labels[i] == label) & (scores[i] > bar))
            weights[i] = lead * (_iou(box, x1[i], y1[i], x2[i], y2[i]) - near)
        for i in range(scores.size):
            if weights[i] > 0:
                total += weights[i]
                for side in range(4):
                    means[row, side] += np.float64(weights[i]) * boxes[i, side]
        for side in range(4):
            means[row, side] = means[row, side] / total if total else box[side]
    return means.astype(boxes.dtype)
