"""Running kernels on PyTorch's own threads.

PyTorch's OpenMP threads spin for milliseconds after each operator, so a second pool would fight them for
the cores. Numba's pools are also unsafe either after `fork` or under concurrent callers.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_importing_process = os.getpid()


def map_ranges[T](task: Callable[[int, int], T], count: int, grain: int) -> list[T]:
    """Call `task(start, stop)` on one range of `count` items per thread, each of at least `grain` items.

    The ranges depend on the thread count alone, so results repeat bit for bit.
    """
    parts = min(torch.get_num_threads(), count // max(grain, 1))
    if parts <= 1:
        return [task(0, count)]
    ranges = list(pairwise(count * part // parts for part in range(parts + 1)))
    if _openmp_parallel is None or os.getpid() != _importing_process:  # OpenMP does not survive a fork
        with ThreadPoolExecutor(parts) as pool:
            return list(pool.map(task, *zip(*ranges)))

    waiting = iter(ranges)
    results: dict[tuple[int, int], T] = {}
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            for bounds in waiting:
                results[bounds] = task(*bounds)
        except BaseException as error:  # an exception cannot cross the C call
            errors.append(error)

    # A smaller team would make OpenMP end its spare threads, and start them again for the next operator.
    _openmp_parallel(_Worker(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [results[bounds] for bounds in ranges]
