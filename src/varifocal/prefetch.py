"""Working ahead of a consumer, on threads. Image decoders release the GIL, and threads share one data set."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

CORES = os.process_cpu_count() or 1


def prefetched[T, R](function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Generator[R]:
    """`map`, with at most `ahead` results made before they are asked for."""
    if not threads:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items, buffersize=ahead)
    finally:
        pool.shutdown(cancel_futures=True)
