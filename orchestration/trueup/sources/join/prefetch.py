"""Has the store look up the next batch's keys while this batch is paired."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")
Entries = dict[bytes, bytes]


def prefetched(
    batches: Iterable[Batch], fetch: Callable[[Batch], Entries], written: Entries
) -> Iterator[tuple[Batch, Entries]]:
    """Each batch with its stored entries.

    Before it asks for the next, the caller gives its changes to the store, and adds them to `written`. The look-up
    that was under way meanwhile may have missed them.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="trueup-prefetch") as thread:
        fetches = ((batch, thread.submit(fetch, batch)) for batch in batches)
        following = next(fetches, None)
        while following:
            (batch, fetching), following = following, next(fetches, None)
            entries = fetching.result()
            entries.update(written)
            written.clear()
            yield batch, entries
