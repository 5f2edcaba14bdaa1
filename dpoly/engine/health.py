"""Decides from successive snapshots of the workers which of them are usable.

The caller passes in the current time, and this module reads no clock.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dpoly.engine.census import WorkerSnapshot
from dpoly.engine.memory import KEEP_BELOW
from dpoly.engine.protocol import Worker


@dataclass
class _History:
    """What is remembered of one worker between snapshots.

    - sighting: the latest snapshot.
    - moved: the time when the worker last finished a block, or had no work.
    - changed: the time when its status last changed, or when it finished a block while paused.
    - pauses: how often it has been excluded because dask paused it for lack of memory.
    - set_aside: whether it is currently excluded for being paused.
    - stuck: whether it is currently excluded for finishing no block.
    """

    sighting: WorkerSnapshot
    moved: float
    changed: float
    pauses: int = 0
    set_aside: bool = False
    stuck: bool = False


class Health:
    """Tracks which workers are unresponsive, paused or stuck.

    A worker is unusable once it has sent no heartbeat for `silence` seconds, has been paused for a quarter of
    that time, or has had work but finished no block for `stall` seconds.
    """

    def __init__(self, silence: float, stall: float) -> None:
        self.silence, self.stall = silence, stall
        self._histories: dict[str, _History] = {}

    def update(self, sightings: Mapping[str, WorkerSnapshot], now: float) -> dict[str, str | None]:
        """Record new snapshots, and return for each worker the reason why it is unusable, or None."""
        self._histories = {
            address: self._histories.get(address)
            or _History(seen, now, now - self.stall, set_aside=seen.status == "paused")
            for address, seen in sightings.items()
        }
        return {
            address: self._judge(self._histories[address], seen, now) for address, seen in sightings.items()
        }

    def worker(self, address: str) -> Worker:
        """Return a worker's resources.

        The memory that the job may fill is halved each time the worker is excluded because dask paused it.
        """
        history = self._histories[address]
        seen = history.sighting
        return Worker(seen.threads, seen.memory, round(KEEP_BELOW * seen.memory * (1 - 0.5**history.pauses)))

    def waits(self, now: float) -> list[str]:
        """Describe each worker that has tasks but has finished no block for `silence / 2` seconds, and why."""
        return [
            f"worker {address}, "
            + ("which is still at one block" if each.sighting.executing else "whose threads other tasks hold")
            for address, each in self._histories.items()
            if now - each.moved > self.silence / 2
        ]

    def _judge(self, history: _History, seen: WorkerSnapshot, now: float) -> str | None:
        """Update one worker's history from the snapshot `seen`, and return why it is unusable, or None."""
        before, history.sighting = history.sighting, seen
        advanced = seen.progress != before.progress
        if advanced or not (seen.assigned and before.assigned):
            history.moved = now
        if seen.status != before.status or advanced and seen.status == "paused":
            history.changed = now
        history.stuck = (
            now - history.moved > self.stall or history.stuck and not advanced and seen.executing > 0
        )
        if seen.silent >= self.silence:
            return "has fallen silent"
        if seen.status == "paused" and not history.set_aside and now - history.changed > self.silence / 4:
            history.set_aside, history.pauses = True, history.pauses + 1
        # A worker that pauses repeatedly must run for longer each time before it is used again, so that the
        # other workers can complete rounds in between.
        if seen.status == "running" and now - history.changed >= min(2**history.pauses - 2, self.silence):
            history.set_aside = False
        if history.set_aside:
            return "is paused, because its memory is nearly full"
        if history.stuck:
            return f"has not finished a block in {self.stall:g} s"
        return None if seen.status in ("running", "paused") else "is starting or closing"
