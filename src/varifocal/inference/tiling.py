"""Cutting a large image into overlapping tiles, and joining what is found in them."""

import math

import numpy as np
from numpy import ndarray

from varifocal.overlaps import ious

OVERLAP = 0.25  # at least, of a tile's side
EDGE = 0.01  # a box that ends this near a tile's edge may have been cut by it
SAME_OBJECT = 0.5  # IoU, within the part that two tiles share
MIN_TILE, MAX_TILES = 32, 100_000


def windows(size: tuple[int, int], tile: int) -> ndarray:
    """[rows, columns, 4]: the tiles, as boxes."""
    if tile < MIN_TILE:
        raise ValueError(f"tile must be at least {MIN_TILE} pixels, not {tile}")
    counts = [1 + max(0, math.ceil((side - tile) / (tile * (1 - OVERLAP)))) for side in size]
    if math.prod(counts) > MAX_TILES:
        raise ValueError(f"tiles of {tile} pixels would number more than the limit of {MAX_TILES:,}")
    starts = [np.linspace(0, max(side - tile, 0), count).round().astype(int) for side, count in zip(size, counts)]
    corners = np.stack(np.meshgrid(*starts), -1)
    return np.concatenate([corners, np.minimum(corners + tile, size)], -1)


def merge(
    tiles: ndarray, owners: ndarray, boxes: ndarray, scores: ndarray, labels: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """One detection for each object. `owners` is each box's tile, ascending; boxes are in the whole image."""
    columns, flat = tiles.shape[1], tiles.reshape(-1, 4)
    own, margin = flat[owners], EDGE * (flat[0, 2:] - flat[0, :2]).max()
    cut = (abs(boxes - own) < margin) & (own != [0, 0, *flat[-1, 2:]])  # per side
    # A piece that lies wholly inside the next tile belongs to an object of which that tile sees more.
    redundant = np.zeros(len(boxes), bool)
    for side, step in enumerate((-1, -columns, 1, columns)):
        opposite, neighbour = (side + 2) % 4, flat[(owners + step) % len(flat)]
        redundant |= cut[:, side] & ((boxes[:, opposite] - neighbour[:, opposite]) * np.sign(step) > margin)
    owners, boxes, scores, labels, cut = (c[~redundant] for c in (owners, boxes, scores, labels, cut.any(1)))

    groups = _same_objects(tiles, owners, boxes, labels)
    order = np.lexsort((-scores, cut, groups))  # a whole view before a cut one
    leaders = order[np.unique(groups[order], return_index=True)[1]]
    corners, best = boxes.copy(), scores.copy()
    np.minimum.at(corners[:, :2], groups, boxes[:, :2])
    np.maximum.at(corners[:, 2:], groups, boxes[:, 2:])
    np.maximum.at(best, groups, scores)
    leaders = leaders[np.argsort(-best[groups[leaders]], kind="stable")]
    joined = np.where(cut[leaders, None], corners[groups[leaders]], boxes[leaders])
    return joined, best[groups[leaders]], labels[leaders]


def _same_objects(tiles: ndarray, owners: ndarray, boxes: ndarray, labels: ndarray) -> ndarray:
    """For each box, the index of one that stands for its object."""
    flat, parents = tiles.reshape(-1, 4), np.arange(len(boxes))
    starts = np.searchsorted(owners, np.arange(len(flat) + 1))

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for first in np.unique(owners).tolist():
        low, high = (
            np.maximum(flat[first, :2], flat[first + 1 :, :2]),
            np.minimum(flat[first, 2:], flat[first + 1 :, 2:]),
        )
        for later in np.flatnonzero((high > low).all(1)).tolist():
            a, b = (np.arange(starts[tile], starts[tile + 1]) for tile in (first, first + 1 + later))
            if not len(b):
                continue
            shared = np.tile(low[later], 2), np.tile(high[later], 2)
            iou = ious(boxes[a].clip(*shared), boxes[b].clip(*shared)) * (labels[a, None] == labels[b])
            # Only each other's best, or a crowd would be chained into one object.
            mutual = (iou > SAME_OBJECT) & (iou == iou.max(0)) & (iou == iou.max(1, keepdims=True))
            for i, j in zip(*np.nonzero(mutual)):
                parents[root(b[j])] = root(a[i])
    return np.array([root(index) for index in range(len(boxes))], np.int64)
