"""A bounded thread pool for work that releases the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

CPU_COUNT = os.process_cpu_count() or 1
MAX_THREADS = 8  # with more, the Python code between library calls is the bottleneck


def run_in_threads[T](function: Callable[[T], None], items: Iterable[T]) -> None:
    """Call `function` on each of `items` in a thread pool, and re-raise the first exception.

    `items` is consumed lazily, so that few of them are in memory at once.
    """
    thread_count = min(CPU_COUNT, MAX_THREADS)
    pending: deque[Future[None]] = deque()
    # Adjacent items share memory pages, and each submission costs a wait for the GIL.
    chunk_size = min(len(items) // (8 * thread_count), 8) + 1 if isinstance(items, Sized) else 1

    def process_chunk(chunk: Iterable[T]) -> None:
        for item in chunk:
            function(item)

    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in batched(items, chunk_size, strict=False):
            pending.append(pool.submit(process_chunk, chunk))
            if len(pending) > 4 * thread_count:
                pending.popleft().result()
        for future in pending:
            future.result()
