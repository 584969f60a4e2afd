"""Progress on stderr: bars on a terminal, an occasional line elsewhere."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("trueup")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 10
_lock = threading.Lock()
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TextColumn("{task.completed:,.0f} rows"),
    TimeElapsedColumn(),
    console=console,
    transient=True,
    redirect_stdout=False,
    disable=not console.is_terminal,
)


@contextmanager
def bar(label: str, expected_rows: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished rows. Any thread may call it."""
    with _lock:
        task = _bars.add_task(label, total=expected_rows or None)
        if console.is_terminal:
            _bars.start()
    done, last_line = 0, time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        with _lock:
            done += rows
            _bars.advance(task, rows)
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %s rows so far", label, f"{done:,}")

    try:
        yield advance
    finally:
        with _lock:
            _bars.remove_task(task)
            if console.is_terminal and not _bars.tasks:
                _bars.stop()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
