"""The PyTorch forms on a simulated GPU: the CPU's results, no wait for the device, and few operators."""

from helpers import python

SCRIPT = """
import sys
import torch
from simulated_device import simulate
from varifocal import losses, ops

x, labels, shares = torch.randn(6, 4), torch.tensor([0, 1, 2, 3, -100, 1]), torch.rand(6)
corners = torch.rand(6, 4) + torch.tensor([0, 0, 2, 2])
star = torch.randn(1, 4, 3, 3), torch.rand(1, 4, 3, 3), torch.randn(2, 4, 3, 3)
CALLS = [
    (lambda x, y, q: losses.varifocal_loss(x, y, quality=q, weight=q, reduction="positives"), x, labels, shares),
    (lambda x, q: losses.sigmoid_focal_loss(x, q, reduction="mean"), x, x.sigmoid()),
    (lambda x, q: losses.gaussian_focal_loss(x, q, reduction="positives"), x, x.sigmoid()),
    (lambda x, y, w: losses.softmax_focal_loss(x, y, reduction="mean", class_weight=w), x, labels, shares[:4]),
    (losses.distribution_focal_loss, x, shares),
    (losses.giou_loss, corners, corners.flip(0)),
    (lambda x, u, y: losses.pisa_regression_loss(x, u) * losses.pisa_weights(u, y, y, u), x[:, 0], shares, labels),
    (ops.star_conv2d, *star),
    (ops.star_conv2d_at, *star, labels[:4]),
]

def gradient(function, x, *others):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *others).sum(), x)[0]

expected = [gradient(*call) for call in CALLS]
with simulate(sys.argv[1]) as log:
    for (function, *tensors), wanted in zip(CALLS, expected):
        tensors = [tensor.to(sys.argv[1]) for tensor in tensors]
        log.reset()
        found = gradient(function, *tensors)
        assert not log.syncs, log.syncs
        print(log.launches.total())
        torch.testing.assert_close(found.cpu(), wanted)
"""


def test_no_loss_waits_for_the_device(shared):
    # MPS is the stricter of the two, as it also lacks float64 and some operators.
    launches = python("-c", f"import sys; sys.path.append({str(shared / 'tools')!r})" + SCRIPT, "mps").stdout.split()
    assert max(map(int, launches)) < 100, launches
