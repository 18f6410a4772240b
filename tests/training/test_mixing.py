import numpy as np
import pytest
import torch
from helpers import batches_of, write
from PIL import Image

import varifocal
from varifocal.training.mixing import strength_at

LONG = 4000  # steps, of one epoch each


@pytest.fixture
def squares(tmp_path):
    """Eight black pictures, each with one square in its class's own channel."""
    rng = np.random.default_rng(0)
    for image in range(8):
        pixels = np.zeros((96, 128, 3), np.uint8)
        left, top = rng.integers(0, (104, 72))
        pixels[top : top + 24, left : left + 24, image % 3] = 250
        write(tmp_path / f"labels/{image}.txt", f"{image % 3} {(left + 12) / 128} {(top + 12) / 96} 0.1875 0.25")
        Image.fromarray(pixels).save(write(tmp_path / f"images/{image}.png", b""))
    (split,) = varifocal.load_dataset(tmp_path).splits.values()
    return lambda mix: batches_of(split, 128, batch_size=8, crop=96, mix=mix)


def test_mixed_boxes_cover_their_objects_and_nothing_is_left_unmarked(squares):
    batches = squares(mix=True)
    pairs = translucent = 0
    for step in range(100, 120):
        batch = batches.get(step, range(8), step / LONG)
        truth = batch.truth
        unmarked = batch.pixels.clone()
        for image, label, (left, top, right, bottom) in zip(truth.images, truth.labels, truth.boxes.round().int()):
            inside = batch.pixels[image, top + 2 : bottom - 2, left + 2 : right - 2, label]
            assert inside.min() >= 120
            translucent += int(inside.max() < 130)
        regions = torch.cat([truth.boxes, truth.crowds]).round().int().tolist()
        for image, (left, top, right, bottom) in zip(torch.cat([truth.images, truth.crowd_images]), regions):
            unmarked[image, max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = 0
        assert unmarked.max() == 0
        pairs += int((truth.images.bincount() == 2).sum())
    assert pairs > 60 and 30 < translucent < pairs * 2


def test_mixing_spares_short_runs_and_the_end_of_long_ones(squares):
    plain = squares(mix=False)
    mixing = squares(mix=True)

    def is_mixed(step, total):
        return not torch.equal(plain.get(step, range(8)).pixels, mixing.get(step, range(8), step / total).pixels)

    assert is_mixed(100, LONG)
    assert not is_mixed(100, 1000)
    assert not is_mixed(LONG - 500, LONG)


def test_a_long_run_is_not_mixed_if_it_sees_each_image_only_a_few_times():
    assert strength_at(5000, steps_per_epoch=200, progress=0.5) == 0
    assert strength_at(5000, steps_per_epoch=50, progress=0.5) == 1


def test_a_mixed_batch_divides_among_processes(squares):
    batches = squares(mix=True)
    whole, first, second = (batches.get(100, slots, 100 / LONG).pixels for slots in (range(8), range(3), range(3, 8)))
    assert torch.equal(torch.cat([first, second]), whole)
