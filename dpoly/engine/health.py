"""Telling from successive sightings which workers can be relied on. It is given the time, and reads no clock."""

from collections.abc import Mapping
from dataclasses import dataclass

from dpoly.engine.census import Sighting
from dpoly.engine.memory import KEEP_BELOW
from dpoly.engine.protocol import Worker


@dataclass
class _History:
    """The worker last finished a block, or had none to work on, at `moved`. It last paused or resumed at `changed`."""

    sighting: Sighting
    moved: float
    changed: float
    pauses: int = 0
    set_aside: bool = False
    stuck: bool = False


class Health:
    """A worker may be silent for `silence` seconds, paused for a quarter of that, and at one block for `stall`."""

    def __init__(self, silence: float, stall: float) -> None:
        self.silence, self.stall = silence, stall
        self._histories: dict[str, _History] = {}

    def update(self, sightings: Mapping[str, Sighting], now: float) -> dict[str, str | None]:
        """For each worker, what is wrong with it, or None."""
        self._histories = {
            address: self._histories.get(address)
            or _History(seen, now, now - self.stall, set_aside=seen.status == "paused")
            for address, seen in sightings.items()
        }
        return {
            address: self._judge(self._histories[address], seen, now) for address, seen in sightings.items()
        }

    def worker(self, address: str) -> Worker:
        """Each time that a worker had to be left out for its memory, it keeps half as much of the data."""
        history = self._histories[address]
        seen = history.sighting
        return Worker(seen.threads, seen.memory, round(KEEP_BELOW * seen.memory * (1 - 0.5**history.pauses)))

    def waits(self, now: float) -> list[str]:
        """What holds up the workers that have work, and have not finished a block for a while."""
        return [
            f"worker {address}, "
            + ("which is still at one block" if each.sighting.executing else "whose threads other tasks hold")
            for address, each in self._histories.items()
            if now - each.moved > self.silence / 2
        ]

    def _judge(self, history: _History, seen: Sighting, now: float) -> str | None:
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
        # One that pauses again and again must run for longer each time, so that the others get rounds done.
        if seen.status == "running" and now - history.changed >= min(2**history.pauses - 2, self.silence):
            history.set_aside = False
        if history.set_aside:
            return "is paused, because its memory is nearly full"
        if history.stuck:
            return f"has not finished a block in {self.stall:g} s"
        return None if seen.status in ("running", "paused") else "is starting or closing"
