import math

import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d

from varifocal.ops import StarConv2d, star_conv2d, star_conv2d_at


def deformable(features, distances, weight):
    left, top, right, bottom = distances.unbind(1)
    zero = torch.zeros_like(left)
    taps = [
        (dy - row, dx - column)
        for row, dy in ((-1, -top), (0, zero), (1, bottom))
        for column, dx in ((-1, -left), (0, zero), (1, right))
    ]
    return deform_conv2d(features, torch.stack([d for tap in taps for d in tap], 1), weight, padding=1)


def operands(batch=2, channels=5, height=6, width=7, reach=4):
    distances = (torch.rand(batch, 4, height, width) - 0.1) * reach
    return torch.randn(batch, channels, height, width), distances, torch.randn(3, channels, 3, 3)


def assert_same(ours, oracle, tensors, device="cpu", tolerance=5e-5):
    results = []
    for function, place in (ours, {"device": device}), (oracle, {"dtype": torch.float64}):
        leaves = [tensor.detach().to(**place).requires_grad_() for tensor in tensors]
        out = function(*leaves)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    for actual, expected in zip(*results):
        assert_near(actual, expected, tolerance)


@settings(max_examples=8)
@given(st.integers(1, 2), st.sampled_from([1, 3, 70]), st.integers(1, 6), st.integers(2, 6), st.sampled_from([1, 12]))
def test_values_and_gradients_are_the_deformable_convolutions(device, batch, channels, height, width, reach):
    torch.manual_seed(0)
    assert_same(star_conv2d, deformable, operands(batch, channels, height, width, reach), device)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("threads", [1, 3])
def test_work_is_split_over_blocks_and_threads(batch, threads):
    features, distances, _ = operands(batch, 48, 23, 31, reach=15)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same(star_conv2d, deformable, (features, distances, torch.randn(48, 48, 3, 3)))
        with torch.inference_mode():
            assert star_conv2d(features, distances, torch.zeros(48, 48, 3, 3)).count_nonzero() == 0
    finally:
        torch.set_num_threads(before)


def test_at_some_cells(device):
    cells = torch.tensor([83, 0, 41, 42, 41, 7])

    def picked(*tensors):
        return deformable(*tensors).permute(0, 2, 3, 1).flatten(0, 2)[cells]

    assert_same(lambda *tensors: star_conv2d_at(*tensors, cells.to(device)), picked, operands(reach=9), device)


def test_cells_out_of_range_are_refused():
    for cell in -1, 84:
        with pytest.raises(ValueError):
            star_conv2d_at(*operands(), torch.tensor([cell]))


def test_wild_distances(device):
    features, distances, weight = (tensor.to(device) for tensor in operands())
    far = star_conv2d(features, torch.full_like(distances, math.inf), weight)
    assert_near(far, torch.nn.functional.conv2d(features, weight[:, :, 1:2, 1:2]).cpu(), 1e-5)
    distances[0, 0, 3, 3] = math.nan
    assert star_conv2d(features, distances, weight).isnan().any(1).nonzero().tolist() == [[0, 3, 3]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_positions_exact(device, dtype):
    features, distances, weight = (t.to(device, dtype) for t in operands(1, 2, 1, 610))
    expected = deformable(*(tensor.cpu().double() for tensor in (features, distances, weight)))
    assert_near(star_conv2d(features, distances, weight), expected, 0.01)
    with torch.autocast(device, dtype):
        out = star_conv2d(features.float(), distances, weight.float())
    assert out.dtype == dtype
    assert_near(out, expected, 0.02)


def test_second_derivatives():
    def curvature(features, distances, weight):
        (grad,) = torch.autograd.grad(
            star_conv2d(features, distances, weight).square().sum(), weight, create_graph=True
        )
        return grad

    assert_same(curvature, curvature, operands())  # the kernel in float32, against autograd alone in float64


def test_no_cells(device):
    features, distances, weight = (tensor.to(device).requires_grad_() for tensor in operands())
    out = star_conv2d_at(features, distances, weight, torch.zeros(0, dtype=torch.long, device=device))
    out.sum().backward()
    assert out.shape == (0, 3) and weight.grad.count_nonzero() == 0


def test_float64_and_empty():
    assert_same(star_conv2d, deformable, [tensor.double() for tensor in operands()], tolerance=1e-12)
    layer = StarConv2d(5, 3)
    out = layer(*operands(batch=0)[:2])
    out.sum().backward()
    assert out.shape == (0, 3, 6, 7) and layer.weight.grad.count_nonzero() == 0
    with pytest.raises(ValueError, match="distances"):
        layer(torch.zeros(1, 5, 4, 4), torch.zeros(1, 4, 4, 5))


def test_exports_to_onnx_for_any_size():
    pytest.importorskip("onnxruntime")
    star, free = StarConv2d(3, 2).eval(), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example, other = ((torch.randn(b, 3, h, w), 3 * torch.rand(b, 4, h, w)) for b, h, w in ((2, 5, 7), (3, 9, 4)))
    program = torch.onnx.export(star, example, dynamic_shapes=(free, free), verbose=False)
    assert_near(program(*other)[0], star(*other), 1e-5)
