"""Cutting a large image into overlapping tiles, and joining what is found in them."""

import math

import numpy as np
from numpy import ndarray

from varifocal.overlaps import ious

OVERLAP = 0.25  # at least, of a tile's side
EDGE = 0.01  # a box that ends this near a tile's edge may have been cut by it
SAME_OBJECT = 0.5  # IoU, within the part that two tiles share
MIN_TILE = 32
MAX_TILES = 100_000


def check_side(tile: int) -> None:
    if not isinstance(tile, int | np.integer):
        raise TypeError(f"tile must be a whole number of pixels, not {tile!r}")
    if tile < MIN_TILE:
        raise ValueError(f"tile must be at least {MIN_TILE} pixels, not {tile}")


def windows(size: tuple[int, int], tile: int) -> ndarray:
    """[rows, columns, 4]: the tiles, as boxes."""
    step = tile * (1 - OVERLAP)
    counts = [1 + max(0, math.ceil((side - tile) / step)) for side in size]
    if math.prod(counts) > MAX_TILES:
        raise ValueError(f"tiles of {tile} pixels would number more than the limit of {MAX_TILES:,}")
    starts = [np.linspace(0, max(side - tile, 0), count).round().astype(int) for side, count in zip(size, counts)]
    corners = np.stack(np.meshgrid(*starts), axis=-1)
    return np.concatenate([corners, np.minimum(corners + tile, size)], axis=-1)


def merge(
    tiles: ndarray, owners: ndarray, boxes: ndarray, scores: ndarray, labels: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """One detection for each object. `owners` is each box's tile, ascending; boxes are in the whole image."""
    is_cut, is_redundant = _pieces(tiles, owners, boxes)
    owners, boxes, scores, labels, is_cut = (each[~is_redundant] for each in (owners, boxes, scores, labels, is_cut))
    count, objects = _same_objects(tiles.reshape(-1, 4), owners, boxes, labels)

    # An object's box is its best whole view, or else the union of its pieces.
    order = np.lexsort((-scores, is_cut, objects))
    leaders = order[np.searchsorted(objects[order], np.arange(count))]
    unions = boxes[leaders]
    np.minimum.at(unions[:, :2], objects, boxes[:, :2])
    np.maximum.at(unions[:, 2:], objects, boxes[:, 2:])
    joined = np.where(is_cut[leaders, None], unions, boxes[leaders])
    best_scores = scores[leaders]
    np.maximum.at(best_scores, objects, scores)
    ranking = np.argsort(-best_scores, kind="stable")
    return joined[ranking], best_scores[ranking], labels[leaders][ranking]


def _pieces(tiles: ndarray, owners: ndarray, boxes: ndarray) -> tuple[ndarray, ndarray]:
    """For each box, whether its tile's edge cuts it, and whether a neighbouring tile sees more of its object."""
    columns = tiles.shape[1]
    tiles = tiles.reshape(-1, 4)
    own = tiles[owners]
    margin = EDGE * (tiles[0, 2:] - tiles[0, :2]).max()
    image_border = [0, 0, *tiles[-1, 2:]]
    cut_sides = (abs(boxes - own) < margin) & (own != image_border)
    is_redundant = np.zeros(len(boxes), bool)
    for side, step in enumerate((-1, -columns, 1, columns)):
        neighbours = tiles[(owners + step) % len(tiles)]
        far_side = (side + 2) % 4
        inside_neighbour = (boxes[:, far_side] - neighbours[:, far_side]) * np.sign(step) > margin
        is_redundant |= cut_sides[:, side] & inside_neighbour
    return cut_sides.any(axis=1), is_redundant


def _same_objects(tiles: ndarray, owners: ndarray, boxes: ndarray, labels: ndarray) -> tuple[int, ndarray]:
    """The number of objects, and each box's object."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and only tiling needs it

    starts = np.searchsorted(owners, np.arange(len(tiles) + 1))
    occupied = np.unique(owners)
    links = [np.zeros((2, 0), np.int64)]
    for place, first in enumerate(occupied):
        later = occupied[place + 1 :]
        lows = np.maximum(tiles[first, :2], tiles[later, :2])
        highs = np.minimum(tiles[first, 2:], tiles[later, 2:])
        overlapping = (highs > lows).all(axis=1)
        own = np.arange(starts[first], starts[first + 1])
        for second, low, high in zip(later[overlapping], lows[overlapping], highs[overlapping]):
            other = np.arange(starts[second], starts[second + 1])
            shared = np.tile(low, 2), np.tile(high, 2)
            iou = ious(boxes[own].clip(*shared), boxes[other].clip(*shared))
            iou *= labels[own, None] == labels[other]
            # Only each other's best, or a crowd would be chained into one object.
            mutual = (iou > SAME_OBJECT) & (iou == iou.max(axis=0)) & (iou == iou.max(axis=1, keepdims=True))
            rows, columns = np.nonzero(mutual)
            links.append(np.stack([own[rows], other[columns]]))
    pairs = np.hstack(links)
    graph = coo_array((np.ones(pairs.shape[1]), pairs), shape=(len(boxes), len(boxes)))
    return csgraph.connected_components(graph, directed=False)
