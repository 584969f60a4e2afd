"""Who may run next."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool

RUNNING_A_TENANT = 2
WAITING_A_TENANT = 32
_RUNNING_IN_ALL = 8
T = TypeVar("T")


class Turns:
    """One tenant's requests queue behind each other, and so cannot take every slot."""

    def __init__(self) -> None:
        self._everyone = asyncio.Semaphore(_RUNNING_IN_ALL)
        self._own = defaultdict[Hashable, asyncio.Semaphore](lambda: asyncio.Semaphore(RUNNING_A_TENANT))
        self._present: Counter[Hashable] = Counter()

    async def take(self, tenant: Hashable, work: Callable[[], T]) -> T:
        if self._present[tenant] >= RUNNING_A_TENANT + WAITING_A_TENANT:
            raise HTTPException(429, "This tenant has too many requests waiting.", {"Retry-After": "1"})
        self._present[tenant] += 1
        try:
            async with self._own[tenant], self._everyone:
                return await run_in_threadpool(work)
        finally:
            self._present[tenant] -= 1
            if not self._present[tenant]:
                del self._present[tenant], self._own[tenant]
