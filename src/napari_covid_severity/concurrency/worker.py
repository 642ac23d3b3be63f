"""Call functions in a subprocess, to keep torch and GIL-bound work out of the GUI process.

loky starts the process, because multiprocessing would re-run the user's main script. loky's own
executor is not used: it hangs if the process is killed while sending a reply, it copies each array
into a pickle while holding the GIL, and it has no channel for progress.
"""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from loky.backend import get_context

from ..errors import to_user_error
from .inline import INLINE_EXECUTOR

_CHUNK_BYTES = 1 << 20
_LOW_NICENESS, _IDLE_NICENESS = 5, 19


class _ProgressMessage(tuple[object, ...]):
    """The arguments of one call to `progress`, sent before the reply."""


class WorkerProcess(Executor):
    """A subprocess that runs one call at a time. The first call starts it.

    Args:
        error_type: Exception type to raise if the process dies twice during one call.
        name: What the process works on, for that error's message.
        daemon: Whether the process ends with its parent, even a killed one. Otherwise the
            interpreter waits for it at exit.
        low_priority: Whether to schedule the process below a GUI process.
        idle_priority: Whether to schedule it below low-priority processes too.
    """

    _pipe: Connection
    _parent_pipe: Connection  # carries no data: the worker only waits for it to close

    def __init__(
        self,
        error_type: type[Exception],
        name: str,
        *,
        daemon: bool = True,
        low_priority: bool = True,
        idle_priority: bool = False,
    ) -> None:
        self._error_type, self._name, self._daemon = error_type, name, daemon
        self._niceness = _IDLE_NICENESS if idle_priority else _LOW_NICENESS if low_priority else 0
        self._lock = threading.Lock()
        self._process: BaseProcess | None = None
        self._is_shut_down = False

    def call[T](
        self,
        function: Callable[..., T],
        *arguments: object,
        progress: Callable[..., None] | None = None,
    ) -> T:
        """Call a function in the process and return its result. A dead process is restarted once.

        Args:
            function: Picklable callable.
            *arguments: Its positional arguments.
            progress: If given, `function` receives a `progress` keyword whose calls are forwarded
                to this callback. An exception from the callback kills the process and propagates.
        """
        with self._lock:
            for _ in range(2):
                if self._is_shut_down:
                    break
                if self._process is None:
                    self._start_process()
                try:
                    _send_message(self._pipe, (function, arguments, progress is not None))
                    while isinstance(reply := _receive_message(self._pipe), _ProgressMessage):
                        if progress:
                            progress(*reply)
                except (EOFError, OSError):
                    self._kill_process()
                    continue
                except BaseException:  # including Ctrl+C: the next call would read this reply
                    self._kill_process()
                    raise
                result, error = reply()
                if error:
                    raise error
                return result
        raise self._error_type(
            f"The {self._name}'s process stopped twice, perhaps for lack of memory."
        )

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `fn(*args, **kwargs)` through `call`, blocking until its future is done."""
        return INLINE_EXECUTOR.submit(self.call, partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the process, even during a call. `wait` and `cancel_futures` have no effect."""
        self._is_shut_down = True
        self._kill_process()

    def _start_process(self) -> None:
        context = get_context("loky")
        self._pipe, child_pipe = context.Pipe()
        parent_pipe, self._parent_pipe = context.Pipe(duplex=False)
        arguments = child_pipe, parent_pipe if self._daemon else None, self._niceness
        process = context.Process(target=_serve_requests, args=arguments, daemon=self._daemon)
        self._process = process
        process.start()
        child_pipe.close()
        parent_pipe.close()

    def _kill_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.terminate()
            process.join()


def call_in_new_process[T](function: Callable[[], T], error_type: type[Exception], name: str) -> T:
    """Run a long `function` in a dedicated process, which the interpreter waits for at exit.

    It blocks no other call, and its memory is freed on return. `error_type` and `name` are as for
    `WorkerProcess`.
    """
    with WorkerProcess(error_type, name, daemon=False) as worker:
        return worker.call(function)


def _serve_requests(pipe: Connection, parent_pipe: Connection | None, niceness: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if niceness:
        _lower_priority(niceness)
    if parent_pipe:
        threading.Thread(target=_exit_with_parent, args=(parent_pipe,), daemon=True).start()
    send_lock = threading.Lock()

    def send_progress(*values: object) -> None:
        with send_lock:
            pipe.send(_ProgressMessage(values))

    with suppress(EOFError, ConnectionError):  # the parent has exited
        while not isinstance(request := _receive_message(pipe), _ProgressMessage):
            _send_message(pipe, _run_request(request, send_progress))
            del request  # its buffers may hold a volume


def _lower_priority(niceness: int) -> None:
    if sys.platform == "win32":
        import psutil

        idle, low = psutil.IDLE_PRIORITY_CLASS, psutil.BELOW_NORMAL_PRIORITY_CLASS
        psutil.Process().nice(idle if niceness == _IDLE_NICENESS else low)
    else:
        os.nice(niceness)


def _exit_with_parent(parent_pipe: Connection) -> None:
    """Otherwise an orphaned worker would keep writing into the next run's output directory."""
    with suppress(EOFError, OSError):
        parent_pipe.recv_bytes()
    os._exit(1)


def _run_request(
    load_request: Callable[[], Any], progress: Callable[..., None]
) -> tuple[object, Exception | None]:
    try:
        function, arguments, has_progress = load_request()
        return function(*arguments, **({"progress": progress} if has_progress else {})), None
    except Exception as error:
        return None, to_user_error(error)  # a bug is logged here, where its traceback is


def _send_message(pipe: Connection, message: object) -> None:
    """Send arrays out of band, since copying a volume into a pickle would hold the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    pipe.send((header, [view.nbytes for view in views]))
    for chunk in _split_chunks(views):
        pipe.send_bytes(chunk)


def _receive_message(pipe: Connection) -> Callable[[], Any] | _ProgressMessage:
    """Defer unpickling to the returned function, to tell its errors from those of the pipe."""
    if isinstance(message := pipe.recv(), _ProgressMessage):
        return message
    header, sizes = message
    views = [np.empty(size, np.uint8).data for size in sizes]
    for chunk in _split_chunks(views):
        pipe.recv_bytes_into(chunk)
    return partial(pickle.loads, header, buffers=views)


def _split_chunks(views: list[memoryview]) -> Iterator[memoryview]:
    for view in views:
        for start in range(0, view.nbytes, _CHUNK_BYTES):
            yield view[start : start + _CHUNK_BYTES]
