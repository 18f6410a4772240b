"""The time to group near-copies, without decoding, and the share of scenes that come out whole.

python benchmarks/grouping.py 10000 100000

Each made-up scene has two frames under random names, shifted by up to a tenth of the picture. That is the hard case:
names do not help, and there is no third frame to link the two.
"""

import sys
import time

import cv2
import numpy as np
from timing import heading, row

from varifocal.data.copies.thumbnails import SIDE
from varifocal.data.leaks import find_groups
from varifocal.records import Split

CONTRAST_BY_CELLS = {4: 35, 9: 22, 20: 14, 40: 8}  # falling with frequency, as in photographs
FRAME = 2 * SIDE
MAX_SHIFT = 10


def pair_of_frames(rng):
    size = (FRAME + MAX_SHIFT,) * 2
    scene = 120
    for cells, contrast in CONTRAST_BY_CELLS.items():
        noise = rng.standard_normal((cells, cells), np.float32)
        scene = scene + contrast * cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)
    for left, top in rng.integers(0, MAX_SHIFT + 1, (2, 2)):
        frame = cv2.resize(scene[top : top + FRAME, left : left + FRAME], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        yield (frame * rng.uniform(0.85, 1.15)).clip(0, 255).astype(np.uint8)


def unlabelled_split(count, rng):
    paths = [f"{rng.bytes(6).hex()}.jpg" for _ in range(count)]
    none = np.zeros(0, int)
    starts = np.zeros(count + 1, int)
    return Split(paths, paths, np.full((count, 2), FRAME), starts, np.zeros((0, 4)), none, none, none, {})


if __name__ == "__main__":
    heading("Grouping near-copies", "Images", "CPU seconds", "ms for each", "Scenes whole", "Scenes wrongly joined")
    for scenes in (int(count) // 2 for count in sys.argv[1:]):
        rng = np.random.default_rng(0)
        thumbnails = np.array([frame for _ in range(scenes) for frame in pair_of_frames(rng)])
        split = unlabelled_split(len(thumbnails), rng)
        start = time.process_time()
        first, second = find_groups(split, thumbnails).reshape(scenes, 2).T
        seconds = time.process_time() - start
        whole = first == second
        joined = scenes + (~whole).sum() - len(np.union1d(first, second))
        row(len(split), seconds, 1000 * seconds / len(split), f"{whole.mean():.1%}", joined)
