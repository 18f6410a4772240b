"""The star convolution on the CPU.

Each thread samples a block of cells and multiplies it straight away, so the nine-fold column buffer stays in
cache, and the backward pass samples again instead of storing it.

All backends take `features` [B, H, W, C], `cells` [R] as flat indices into B*H*W, `distances` [R, 4] and
`weight` [O, 9*C], all contiguous. They sample in float32, and multiply in the type of `weight`.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal.kernels.jit import cpu_inline, cpu_kernel, cpu_reduction
from varifocal.kernels.threads import map_ranges

BLOCK_FLOATS = 1 << 17
MIN_BLOCK_CELLS = 256  # below this, matrix products spend their time repacking the weight
MIN_FLOPS_PER_THREAD = 4_000_000
MAX_COPIES_OF_IMAGE = 16


@cpu_inline
def _split(start: int, offset: np.float32, size: int) -> tuple[int, np.float32]:
    """The cell at or before start + offset, and the fraction past it. A NaN stays in the fraction."""
    if offset != offset:
        return start, offset
    offset = min(max(offset, np.float32(-size - 2)), np.float32(size + 2))
    whole = np.floor(offset)
    return start + int(whole), offset - whole


@cpu_inline
def _offset(position: int, before: np.float32, after: np.float32) -> np.float32:
    """From a cell to the first, middle or last of its three taps along one axis."""
    if position == 0:
        return -before
    if position == 1:
        return np.float32(0)
    return after


@cpu_inline
def _tap(shape: tuple[int, ...], cell: int, distances: ndarray, row: int, tap: int) -> tuple:
    """Where a tap's top-left neighbour lies, and its fractions."""
    _, height, width, _ = shape
    y, x = divmod(cell % (height * width), width)
    top, fy = _split(y, _offset(tap // 3, distances[row, 1], distances[row, 3]), height)
    left, fx = _split(x, _offset(tap % 3, distances[row, 0], distances[row, 2]), width)
    return cell + (top - y) * width + (left - x), top, left, fy, fx


@cpu_kernel
def _sample(shape: tuple[int, ...], features: ndarray, cells: ndarray, distances: ndarray, out: ndarray) -> None:
    _, height, width, channels = shape
    one = np.float32(1)
    count = np.uint64(channels)  # unsigned indices skip the test for a negative one
    for row in range(cells.size):
        for tap in range(9):
            corner, top, left, fy, fx = _tap(shape, cells[row], distances, row, tap)
            to = np.uint64((row * 9 + tap) * channels)
            if 0 <= top < height - 1 and 0 <= left < width - 1:
                a = np.uint64(corner * channels)
                c = np.uint64((corner + width) * channels)
                if tap % 3 == 1 or tap // 3 == 1:  # on the cell's row or column: two reads, not four
                    b, f = (c, fy) if tap % 3 == 1 else (a + count, fx)
                    for i in range(count):
                        out[to + i] = (one - f) * features[a + i] + f * features[b + i]
                else:
                    for i in range(count):
                        upper = (one - fx) * features[a + i] + fx * features[a + count + i]
                        lower = (one - fx) * features[c + i] + fx * features[c + count + i]
                        out[to + i] = (one - fy) * upper + fy * lower
                continue
            for i in range(count):
                out[to + i] = 0
            for neighbour in range(4):
                below, right = divmod(neighbour, 2)
                if 0 <= top + below < height and 0 <= left + right < width:
                    share = (fy if below else one - fy) * (fx if right else one - fx)
                    a = np.uint64((corner + below * width + right) * channels)
                    for i in range(count):
                        out[to + i] += share * features[a + i]


@cpu_reduction
def _dot(a: ndarray, a_start: np.uint64, b: ndarray, b_start: np.uint64, count: np.uint64) -> np.float32:
    total = np.float32(0)
    for i in range(count):
        total += a[a_start + i] * b[b_start + i]
    return total


@cpu_kernel
def _scatter(
    shape: tuple[int, ...],
    features: ndarray,
    cells: ndarray,
    distances: ndarray,
    grad_columns: ndarray,
    grad_features: ndarray,
    first_cell: int,
    grad_distances: ndarray,
) -> None:
    """The transpose of `_sample`. `grad_features` starts at `first_cell`."""
    _, height, width, channels = shape
    one = np.float32(1)
    count = np.uint64(channels)
    for row in range(cells.size):
        for tap in range(9):
            corner, top, left, fy, fx = _tap(shape, cells[row], distances, row, tap)
            source = np.uint64((row * 9 + tap) * channels)
            down = tap // 3 - 1
            across = tap % 3 - 1
            for below in range(1 + abs(down)):
                for right in range(1 + abs(across)):
                    if not (0 <= top + below < height and 0 <= left + right < width):
                        continue
                    share_y = fy if below else one - fy
                    share_x = fx if right else one - fx
                    share = share_y * share_x
                    neighbour = corner + below * width + right
                    to = np.uint64((neighbour - first_cell) * channels)
                    for i in range(count):
                        grad_features[to + i] += share * grad_columns[source + i]
                    pull = _dot(grad_columns, source, features, np.uint64(neighbour * channels), count)
                    grad_distances[row, 1 + across] += across * (2 * right - 1) * share_y * pull
                    grad_distances[row, 2 + down] += down * (2 * below - 1) * share_x * pull


def _sampled_blocks(
    features: Tensor, cells: Tensor, distances: Tensor, start: int, stop: int
) -> Iterator[tuple[slice, Tensor]]:
    width = 9 * features.shape[3]
    step = max(MIN_BLOCK_CELLS, BLOCK_FLOATS // width)
    columns = features.new_empty(min(step, stop - start), width)
    shape = tuple(features.shape)
    flat_columns = columns.numpy().ravel()
    flat_features = features.numpy().ravel()
    for first in range(start, stop, step):
        rows = slice(first, min(first + step, stop))
        _sample(shape, flat_features, cells.numpy()[rows], distances.numpy()[rows], flat_columns)
        yield rows, columns[: rows.stop - first]


def forward(features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor) -> Tensor:
    out = weight.new_empty(len(cells), len(weight))
    inference = torch.is_inference_mode_enabled()

    def work(start: int, stop: int) -> None:
        with torch.inference_mode(inference):  # the mode belongs to a thread, and `out` may need it
            for rows, columns in _sampled_blocks(features, cells, distances, start, stop):
                torch.mm(columns.to(weight.dtype), weight.T, out=out[rows])

    map_ranges(work, len(cells), MIN_FLOPS_PER_THREAD // weight.numel())
    return out


def backward(
    grad: Tensor, features: Tensor, cells: Tensor, distances: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _, height, width, _ = shape = tuple(features.shape)
    per_image = height * width
    grad_features = torch.zeros_like(features)
    grad_distances = torch.zeros_like(distances)
    if not len(cells):
        return grad_features, grad_distances, torch.zeros_like(weight)

    def work(start: int, stop: int) -> tuple[slice, Tensor, Tensor]:
        # Stars reach across their image, so each thread but the first sums into its own copy of its images.
        own = cells.numpy()[start:stop]
        images = slice(own.min() // per_image, own.max() // per_image + 1)
        summed = torch.zeros_like(features[images]) if start else grad_features[images]
        grad_weight = torch.zeros_like(weight, dtype=features.dtype)
        for rows, columns in _sampled_blocks(features, cells, distances, start, stop):
            products = columns.to(weight.dtype)
            grad_weight += grad[rows].T @ products
            columns.copy_(torch.mm(grad[rows], weight, out=products))
            _scatter(
                shape,
                features.numpy().ravel(),
                cells.numpy()[rows],
                distances.numpy()[rows],
                columns.numpy().ravel(),
                summed.numpy().ravel(),
                images.start * per_image,
                grad_distances.numpy()[rows],
            )
        return images, summed, grad_weight

    grain = max(MIN_FLOPS_PER_THREAD // weight.numel(), len(cells) // len(features) // MAX_COPIES_OF_IMAGE)
    (_, _, grad_weight), *others = map_ranges(work, len(cells), grain)
    for images, summed, part in others:
        grad_features[images] += summed
        grad_weight += part
    return grad_features, grad_distances, grad_weight.to(weight.dtype)
