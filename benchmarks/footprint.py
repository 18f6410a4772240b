"""The losses' extra memory, and what a first call costs. Linux only.

python benchmarks/footprint.py
"""

import os
import subprocess
import sys
import tempfile

from timing import describe, heading, row

STATUS = """
import re, torch
from pathlib import Path
from varifocal import losses
status = lambda key: int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
"""
MEMORY = """
def step(rows):
    x = torch.randn(rows, 80, requires_grad=True)
    targets = torch.rand(rows, 80) if {dense} else torch.randint(81, (rows,))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status("VmRSS")
    losses.{name}(x, targets, reduction="positives").backward()
    return (status("VmHWM") - before) / x.nbytes
step(2000)
print(step(400_000))
"""
MAP_MEMORY = """
def step(side):
    x = torch.randn(8, 21, side, side).contiguous(memory_format=torch.{layout}).requires_grad_()
    labels = torch.randint(22, (8, side, side))
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    losses.softmax_focal_loss(x, labels, reduction="mean", dim=1, ignore_index=21).backward()
    return (status("VmHWM") - before) / x.nbytes
step(16)
print(step(256))
"""
FIRST_CALL = """
import time, torch
start = time.perf_counter()
from varifocal import losses, ops
imported = time.perf_counter()
x = torch.rand(1, 4, 5, 5, requires_grad=True)
{call}
print(imported - start, time.perf_counter() - imported)
"""
CALLS = {
    "varifocal_loss": "losses.varifocal_loss(x, x).sum().backward()",
    "star_conv2d": "ops.star_conv2d(x, x, torch.ones(4, 4, 3, 3)).sum().backward()",
    "nms": "ops.nms(torch.rand(5, 4), torch.rand(5), 0.5)",
}


def fresh_process(script, **environment):
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    return [float(value) for value in output.split()]


def peak(script, **settings):
    return f"{fresh_process(STATUS + script.format(**settings))[0]:.2f}x"


if __name__ == "__main__":
    describe("cpu")
    heading("Peak extra memory over the logits' size, the gradient included", "Loss", "Labels", "Dense")
    for name in "varifocal_loss", "sigmoid_focal_loss":
        row(name, *(peak(MEMORY, name=name, dense=dense) for dense in (False, True)))
    heading("The same for softmax focal loss on 8 x 21 x 256 x 256 logits", "Layout", "Labels")
    for layout in "contiguous_format", "channels_last":
        row(layout, peak(MAP_MEMORY, layout=layout))
    heading("Seconds in a new process", "Function", "Import", "First call ever", "First call after that")
    for name, call in CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (fresh_process(FIRST_CALL.format(call=call), NUMBA_CACHE_DIR=cache) for _ in range(2))
        row(name, warm[0], cold[1], warm[1])
