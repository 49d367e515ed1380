"""One poll of the database for all the clients that wait on jobs, however many they are."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from service.api.transactions import ShortTransactions
from service.stopping import Stop
from service.store import counters, jobs
from service.store.errors import STORAGE_FAULTS

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.015, 0.1
IDS_A_QUERY = 1000


class Watcher:
    def __init__(self, short: ShortTransactions, stop: Stop) -> None:
        self._short, self._stop = short, stop
        self._waiting: dict[asyncio.Event, str] = {}
        # Jobs that may have ended before their clients began to wait.
        self._unchecked: set[str] = set()
        self._newest_at, self._jobs_ended = 0.0, -1.0
        self._task: asyncio.Task[None] | None = None

    async def wait(self, job_id: str, seconds: float) -> None:
        """Until the job ends or the time is up. While the service stops, only for a moment."""
        woken = asyncio.Event()
        self._waiting[woken], self._newest_at = job_id, time.monotonic()
        self._unchecked.add(job_id)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), seconds)
        finally:
            del self._waiting[woken]

    async def _watch(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._pause())
            try:
                ended = await self._newly_ended()
            except STORAGE_FAULTS:
                # The jobs outlive an outage, so their clients go on waiting.
                ended, self._jobs_ended = set(), -1
                await asyncio.sleep(MAX_POLL_SECONDS)
            for woken, job_id in self._waiting.items():
                if job_id in ended or self._stop.is_asked:
                    woken.set()

    def _pause(self) -> float:
        """A small share of the time that the newest client has waited. In a crowd, builds need the CPU more."""
        pause = max((time.monotonic() - self._newest_at) / 30, MIN_POLL_SECONDS * len(self._waiting))
        return MAX_POLL_SECONDS if self._stop.is_asked else min(pause, MAX_POLL_SECONDS)

    async def _newly_ended(self) -> set[str]:
        """The count of ended jobs is one small read, and says whether the jobs are worth looking at."""
        count = await self._short.run(counters.jobs_ended)
        job_ids = list(self._unchecked if count == self._jobs_ended else set(self._waiting.values()))
        self._unchecked, self._jobs_ended = set(), count
        ended: set[str] = set()
        for start in range(0, len(job_ids), IDS_A_QUERY):
            ended.update(await self._short.run(partial(jobs.ended_among, job_ids=job_ids[start:][:IDS_A_QUERY])))
        return ended
