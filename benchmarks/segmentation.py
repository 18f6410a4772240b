"""Focal losses on [B, C, H, W] logits, and every kind of loss from 1,000 logits up, beside their peers.

pip install kornia fvcore
python benchmarks/segmentation.py [maps] [sizes]
"""

import sys
from functools import partial
from unittest import mock

import kornia.losses
import torch
import torchvision
from timing import describe, heading, race, ratio, row
from torch.nn import functional

from varifocal import losses

# On import, fvcore calls a function that PyTorch has removed.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import fvcore.nn

VOID = 255


def plain_softmax_focal(x, labels):
    entropy = functional.cross_entropy(x, labels, reduction="none", ignore_index=VOID)
    return ((1 - (-entropy).exp()) ** 2 * entropy).sum() / (labels != VOID).sum()


def with_gradient(calls, x):
    return [lambda call=call: torch.autograd.grad(call(), x) for call in calls]


def labelled(shape):
    x = torch.randn(shape)
    labels = torch.randint(shape[1], x[:, 0].shape)
    labels[torch.rand(labels.shape) < 0.05] = VOID
    return x, labels


def time_maps():
    columns = "Logits", "Layout", "Ours, ms", "vs kornia", "vs compiled"
    heading("Softmax focal loss with an ignored label, forward and backward", *columns)
    for shape, layout in (
        ((8, 21, 256, 256), torch.contiguous_format),
        ((8, 21, 256, 256), torch.channels_last),
        ((2, 150, 129, 129), torch.contiguous_format),
        ((16, 2, 200, 300), torch.contiguous_format),
    ):
        x, labels = labelled(shape)
        x = x.contiguous(memory_format=layout).requires_grad_()
        torch.compiler.reset()
        calls = [
            partial(losses.softmax_focal_loss, x, labels, reduction="mean", dim=1, ignore_index=VOID),
            partial(kornia.losses.focal_loss, x, labels, None, reduction="mean", ignore_index=VOID),
            partial(torch.compile(plain_softmax_focal, dynamic=False), x, labels),
        ]
        steps = with_gradient(calls, x)
        torch.testing.assert_close(steps[0](), steps[2](), atol=1e-10, rtol=1e-3)
        ours, theirs, compiled = race(steps, "cpu")
        name = str(layout).removeprefix("torch.")
        row(" x ".join(map(str, shape)), name, ours, ratio(theirs, ours), ratio(compiled, ours))


def contenders(shape):
    """For each loss: its name, its peers' names, the tensor that takes the gradient, and our call before theirs."""
    x, labels = labelled(shape)
    x.requires_grad_()
    options = {"reduction": "mean", "ignore_index": VOID}
    calls = [
        partial(losses.softmax_focal_loss, x, labels, dim=1, **options),
        partial(kornia.losses.focal_loss, x, labels, None, **options),
        partial(plain_softmax_focal, x, labels),
    ]
    yield "`softmax_focal_loss`", "kornia, formula", x, calls

    class_weight = torch.rand(shape[1])
    for name, ours, theirs in (
        ("", {}, {}),
        (", `class_weight`", {"class_weight": class_weight}, {"weight": class_weight}),
        (", `label_smoothing`", {"label_smoothing": 0.1}, {"label_smoothing": 0.1}),
    ):
        calls = [
            partial(losses.cross_entropy, x, labels, dim=1, **options, **ours),
            partial(functional.cross_entropy, x, labels, **options, **theirs),
        ]
        yield f"`cross_entropy`{name}", "PyTorch", x, calls

    shares = torch.randn(shape).softmax(1)
    calls = [partial(losses.cross_entropy, x, shares, "mean", dim=1), partial(functional.cross_entropy, x, shares)]
    yield "`cross_entropy`, probabilities", "PyTorch", x, calls

    mask = (torch.rand(shape) < 0.1).float()
    functions = losses.sigmoid_cross_entropy, functional.binary_cross_entropy_with_logits
    yield "`sigmoid_cross_entropy`", "PyTorch", x, [partial(each, x, mask, reduction="mean") for each in functions]

    functions = (
        losses.sigmoid_focal_loss,
        torchvision.ops.sigmoid_focal_loss,
        fvcore.nn.sigmoid_focal_loss,
        kornia.losses.binary_focal_loss_with_logits,
    )
    calls = [partial(each, x, mask, 0.25, 2.0, "mean") for each in functions]
    yield "`sigmoid_focal_loss`", "torchvision, fvcore, kornia", x, calls

    corners = 100 * torch.rand(x.numel() // 4, 2)
    targets = torch.cat([corners, corners + 20], 1)
    boxes = (targets + torch.rand_like(targets)).requires_grad_()
    functions = losses.giou_loss, torchvision.ops.generalized_box_iou_loss, fvcore.nn.giou_loss
    calls = [partial(each, boxes, targets, "mean") for each in functions]
    yield "`giou_loss`", "torchvision, fvcore", boxes, calls

    both = boxes, targets.clone().requires_grad_()
    yield "`giou_loss`, both gradients", "torchvision, fvcore", both, [partial(f, *both, "mean") for f in functions]


def time_sizes():
    shapes = (50, 20), (1, 10, 32, 32), (1500, 20), (5000, 20), (2, 21, 150, 150)
    heading(
        "Against the fastest peer, forward and backward", "Loss", "Peers", *(" x ".join(map(str, s)) for s in shapes)
    )
    for cases in zip(*map(contenders, shapes)):
        cells = []
        for _, _, leaves, calls in cases:
            ours, *theirs = race(with_gradient(calls, leaves), "cpu", seconds=0.3, rounds=9)
            cells.append(ratio(min(theirs), ours))
        name, peers, _, _ = cases[0]
        row(name, peers, *cells)


if __name__ == "__main__":
    torch.manual_seed(0)
    describe("cpu")
    parts = {"maps": time_maps, "sizes": time_sizes}
    for part in sys.argv[1:] or parts:
        parts[part]()
