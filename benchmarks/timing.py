"""Side-by-side timing and the table that reports it."""

import platform
import statistics
import time
from importlib.metadata import version

import torch


def race(contenders, device, seconds=1.0, rounds=5):
    """Median milliseconds per call of each function. They take turns, so that all meet the same noise."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timed(function, calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        return (time.perf_counter() - start) / calls

    calls = []
    for function in contenders:
        timed(function, 1)  # compiles
        calls.append(max(1, round(seconds / rounds / len(contenders) / timed(function, 1))))
    laps = [[timed(function, count) for function, count in zip(contenders, calls)] for _ in range(rounds)]
    return [1000 * statistics.median(times) for times in zip(*laps)]


def heading(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def row(*cells):
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def ratio(theirs, ours):
    return f"{theirs / ours:.1f}x"


def describe(device):
    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "numba"))
    print(f"{platform.machine()}, {hardware}, {torch.get_num_threads()} threads; {versions}")
