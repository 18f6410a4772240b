import pytest
import torch
from helpers import assert_near

from varifocal.models.heads.star_sampling import cells_of, sample_stars
from varifocal.ops import star_conv2d


@pytest.mark.parametrize("farthest", [0.5, 3, 40])
def test_sampled_stars_are_those_of_the_star_convolution(farthest):
    maps = [torch.randn(2, 6, 12 >> level, 8 >> level, requires_grad=True) for level in range(3)]
    reaches = [torch.rand(2, 4, *level.shape[2:]) * farthest for level in maps]
    weight = torch.randn(5, 6, 3, 3)

    def flat(levels):
        return torch.cat([level.flatten(2).mT for level in levels], 1)

    images = torch.randint(2, (200,))
    locations = torch.randint(96 + 24 + 6, (200,))
    expected = flat(star_conv2d(level, reach, weight) for level, reach in zip(maps, reaches))[images, locations]
    taps = sample_stars(flat(maps), cells_of(maps, (8, 16, 32)), images, locations, flat(reaches)[images, locations])
    actual = taps @ weight.permute(0, 2, 3, 1).flatten(1).T
    assert_near(actual, expected, 1e-5)
    grads = (torch.autograd.grad(result.square().sum(), maps) for result in (actual, expected))
    for ours, theirs in zip(*grads):
        assert_near(ours, theirs, 1e-5)
