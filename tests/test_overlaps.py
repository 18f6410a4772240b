import numpy as np
import pytest
import torch
from helpers import plain_iou, random_boxes
from hypothesis import given
from hypothesis import strategies as st

from varifocal import overlaps


@given(st.integers(0, 40), st.integers(0, 40), st.sampled_from([3, 10**5]))
def test_the_sweep_finds_every_pair_that_overlaps(monkeypatch, first, second, at_once):
    monkeypatch.setattr(overlaps, "PAIRS_AT_ONCE", at_once)
    torch.manual_seed(first * 41 + second)
    a, b = (random_boxes(count, 20, 0, 15).round().double().numpy() - 9 for count in (first, second))
    a_images, b_images = (torch.randint(3, (count,)).numpy() for count in (first, second))
    pairs = [(i, j) for i in range(first) for j in range(second) if a_images[i] == b_images[j]]
    expected = {(i, j): iou for i, j in pairs if (iou := plain_iou(a[i], b[j]))}
    found = overlaps.touching(a, a_images, b, b_images)
    assert dict(zip(zip(found.first, found.second), found.ious)) == pytest.approx(expected)
    assert len(found.first) == len(expected) and (np.diff(found.first) >= 0).all()
