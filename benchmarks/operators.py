"""The losses, the star convolution and NMS beside their peers, in float32.

python benchmarks/operators.py [losses] [star] [nms] [--device cuda] [--backend triton]
"""

import argparse
from contextlib import nullcontext
from functools import partial

import torch
import torchvision
from timing import describe, heading, race, ratio, row
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from varifocal import kernels, losses, ops


def eager_varifocal(x, q, gamma):
    weight = torch.where(q > 0, q, 0.75 * x.sigmoid().pow(gamma))
    return (binary_cross_entropy_with_logits(x, q, reduction="none") * weight).sum()


def eager_focal(x, q, gamma):
    return torchvision.ops.sigmoid_focal_loss(x, q, gamma=gamma, reduction="sum")


def with_backward(function, *leaves):
    return lambda: torch.autograd.grad(function(), leaves)


def loss_row(device, name, rows, classes, dense, gamma):
    x = (torch.randn(rows, classes, device=device) * 2 - 4).requires_grad_()
    labels = torch.randint(classes, (rows,), device=device)
    labels[torch.rand(rows, device=device) > 0.02] = classes
    quality = torch.rand(rows, device=device) if name == "varifocal" else torch.ones(rows, device=device)
    q = one_hot(labels, classes + 1)[:, :-1] * quality[:, None]  # the peers get this for free
    if name == "varifocal":
        ours = partial(losses.varifocal_loss, quality=None if dense else quality)
        eager = eager_varifocal
    else:
        ours = losses.sigmoid_focal_loss
        eager = eager_focal
    torch.compiler.reset()
    calls = [
        partial(ours, x, q if dense else labels, gamma=gamma, reduction="sum", background=classes),
        partial(eager, x, q, gamma),
        partial(torch.compile(eager, dynamic=False), x, q, gamma),
    ]
    steps = [with_backward(call, x) for call in calls]
    torch.testing.assert_close(steps[0](), steps[1](), atol=1e-5, rtol=1e-4)
    mine, plain, compiled = race(steps, device)
    case = f"{name}, {'dense' if dense else 'labels'}, gamma {gamma:g}"
    row(case, f"{rows:,} x {classes}", mine, ratio(plain, mine), ratio(compiled, mine))


def time_losses(device):
    heading("Losses, forward and backward", "Loss", "Logits", "Ours, ms", "vs eager", "vs compiled")
    for name in "varifocal", "focal":
        for shape in (8_525, 3), (1_100_003, 1), (150_001, 7), (16_800, 80), (179_200, 80), (3_001, 1203):
            loss_row(device, name, *shape, dense=False, gamma=2.0)
        for dense, gamma in (True, 2.0), (False, 1.5), (True, 1.5):
            loss_row(device, name, 22_301, 80, dense, gamma)


def deformable_star(features, distances, weight):
    left, top, right, bottom = distances.unbind(1)
    zero = torch.zeros_like(left)
    offsets = [d for dy in (1 - top, zero, bottom - 1) for dx in (1 - left, zero, right - 1) for d in (dy, dx)]
    return torchvision.ops.deform_conv2d(features, torch.stack(offsets, 1), weight, padding=1)


def time_star(device):
    columns = "B x C x H x W", "Forward, ms", "vs deform_conv2d", "With backward, ms", "vs deform_conv2d"
    heading("Star convolution", *columns)
    for shape in (8, 32, 20, 27), (4, 64, 40, 40), (2, 128, 37, 53), (2, 256, 25, 34), (1, 256, 80, 80):
        batch, channels, height, width = shape
        features = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        distances = torch.rand(batch, 4, height, width, device=device) * 8
        weight = torch.randn(channels, channels, 3, 3, device=device) * 0.02
        leaves = [t.requires_grad_() for t in (features, distances, weight)]
        calls = [partial(convolve, *leaves) for convolve in (ops.star_conv2d, deformable_star)]
        with torch.no_grad():
            grad = calls[0]()
            torch.testing.assert_close(grad, calls[1](), atol=1e-3, rtol=1e-3)
            forward = race(calls, device)
        both = race([lambda c=c, g=grad, t=leaves: torch.autograd.grad(c(), t, g) for c in calls], device)
        row(" x ".join(map(str, shape)), forward[0], ratio(*forward[::-1]), both[0], ratio(*both[::-1]))


def time_nms(device):
    heading("NMS at IoU 0.6, clustered boxes", "Boxes", "Classes", "Kept", "Ours, ms", "vs torchvision")
    for count, classes in (300, 1), (300, 20), (1000, 1), (5000, 1), (5000, 80), (30000, 1), (30000, 80):
        objects = count // 20
        corners = torch.rand(objects, 2) * 1000
        sizes = 20 + torch.rand(objects, 2) * 150
        owner = torch.randint(objects, (count,))
        boxes = torch.cat([corners, corners + sizes], 1)[owner]
        boxes += torch.randn(count, 4) * 0.06 * sizes.repeat(1, 2)[owner]
        arguments = [boxes, torch.randperm(count) / count]
        if classes > 1:
            arguments.append(torch.randint(classes, (objects,))[owner])
        name = "batched_nms" if classes > 1 else "nms"
        arguments = [t.to(device) for t in arguments]
        calls = [partial(getattr(library, name), *arguments, 0.6) for library in (ops, torchvision.ops)]
        kept = calls[0]()
        assert torch.equal(kept, calls[1]())
        ours, theirs = race(calls, device)
        row(f"{count:,}", classes, f"{len(kept):,}", ours, ratio(theirs, ours))


if __name__ == "__main__":
    parts = {"losses": time_losses, "star": time_star, "nms": time_nms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", choices=kernels.BACKENDS)
    options = parser.parse_args()
    torch.manual_seed(0)
    describe(options.device)
    with kernels.use_backend(options.backend) if options.backend else nullcontext():
        for part in options.parts:
            parts[part](options.device)
