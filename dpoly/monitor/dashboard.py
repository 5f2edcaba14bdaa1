"""The page at /dpoly on dask's dashboard. `dask scheduler --preload dpoly.monitor.dashboard` serves it from the start.

dask has no public way to add a page. This plugin adds routes to the scheduler's Tornado application.
"""

import asyncio
import math
import time
from collections.abc import Container
from typing import Any

from distributed import SchedulerPlugin
from tornado.web import RedirectHandler, RequestHandler

from dpoly.monitor.page import render

# The dask event topic under which drivers log updates of their runs.
TOPIC = "dpoly"
# The scheduler keeps the last KEPT_RUNS ended fits, and as many other ended commands. A run's progress
# records are thinned when there are more than KEPT_RECORDS.
KEPT_RUNS, KEPT_RECORDS = 20, 2000
# A run is shown as stale if its driver has sent no update for this many seconds. A healthy driver sends two
# updates a second.
STALE_SECONDS = 5.0
# The server delays each answer to the live page by this many seconds, which sets how often the page polls.
POLL_SECONDS = 0.5


def dask_setup(scheduler: Any) -> None:
    """The hook that dask calls when this module is preloaded into a scheduler."""
    scheduler.add_plugin(Runs())


class Runs(SchedulerPlugin):
    """Keeps the recent runs on the scheduler, from the events that their drivers log."""

    name = "dpoly-dashboard"
    idempotent = True

    def __init__(self) -> None:
        self.runs: dict[str, dict[str, Any]] = {}
        self.closing, self.watched = False, -math.inf
        self._heard: dict[str, float] = {}
        self._present: Container[str] = ()

    async def start(self, scheduler: Any) -> None:
        self.scheduler_id, prefix = scheduler.id, "(?:/.*)?"
        self._present = scheduler.workers  # The scheduler keeps this mapping up to date.
        routes = [
            (rf"{prefix}/dpoly", _Page),
            (rf"{prefix}/dpoly/", RedirectHandler, {"url": "../dpoly", "permanent": False}),
            (rf"{prefix}/dpoly/runs\.json", _Figures, {"plugin": self}),
        ]
        scheduler.http_application.add_handlers(".*", routes)

    def log_event(self, topic: str, msg: Any) -> None:
        """Stores a driver's update of its run, and forgets the oldest ended runs.

        An update has all of the run's fields, but only the progress records from the index `first_record` on.
        """
        if topic != TOPIC:
            return
        news = dict(msg)
        before = self.runs.get(news["id"], {})
        earlier = before.get("records", []) if news.pop("first_record") else []
        self.runs[news["id"]] = news | {
            "records": _thinned([*earlier, *news["records"]]),
            "workers": self._with_losses(news.get("workers", []), before.get("workers", [])),
        }
        self._heard[news["id"]] = time.monotonic()
        for is_fit in (True, False):
            ended = (
                k
                for k, r in self.runs.items()
                if r["status"] != "running" and (r["command"] == "train") == is_fit
            )
            for key in sorted(ended, key=self._heard.__getitem__)[:-KEPT_RUNS]:
                del self.runs[key], self._heard[key]

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        """Marks the worker as lost in each running run at once, even if the run's driver is busy."""
        for run in self.runs.values():
            if run["status"] == "running":
                run["workers"] = self._with_losses(run["workers"], [])

    def _with_losses(
        self, workers: list[dict[str, Any]], earlier: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Those `workers` that are still connected, then a "lost" entry for each in either list that is not."""
        names = dict.fromkeys(each["worker"] for each in [*earlier, *workers])
        present = [each for each in workers if each["worker"] in self._present]
        return present + [{"worker": name, "lost": True} for name in names if name not in self._present]

    def remove_client(self, scheduler: Any, client: str) -> None:
        for run in self.runs.values():
            if run["client"] == client and run["status"] == "running":
                run["status"] = "driver lost"

    async def before_close(self) -> None:
        """Delays the scheduler's shutdown briefly if a browser is polling.

        The page then receives the final figures, and learns that the shutdown is deliberate.
        """
        self.closing = True
        if time.monotonic() - self.watched < 4 * POLL_SECONDS:
            await asyncio.sleep(2 * POLL_SECONDS)

    def figures(self, known: list[str]) -> dict[str, Any]:
        """The content of runs.json, with the newest run first.

        `known` has the ids of ended runs that the page already holds. Only the id of each of those is sent.
        """
        runs = [
            {"id": key} if key in known else self._with_state(run) for key, run in reversed(self.runs.items())
        ]
        return {"runs": runs, "scheduler": self.scheduler_id, "closing": self.closing}

    def _with_state(self, run: dict[str, Any]) -> dict[str, Any]:
        silent, state = time.monotonic() - self._heard[run["id"]], run["status"].partition(":")[0]
        if state == "running":
            state = "stale" if silent > STALE_SECONDS else "waiting" if run["waiting"] else state
        return run | {"state": state, "silent_seconds": silent}


def _thinned(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """If there are too many records, drops every second one of the phase "fit".

    The records of other phases, and the last record, are always kept.
    """
    if len(records) <= KEPT_RECORDS:
        return records
    return [each for i, each in enumerate(records) if each["phase"] != "fit" or (len(records) - i) % 2]


class _Page(RequestHandler):
    def get(self) -> None:
        self.write(render())


class _Figures(RequestHandler):
    def initialize(self, plugin: Runs) -> None:
        self.plugin = plugin

    async def get(self) -> None:
        """Answers with the runs as JSON, after a delay if the request has the argument `paced`.

        The server does the waiting between polls, because browsers slow down the timers of a hidden page.
        """
        if self.get_argument("paced", None):
            self.plugin.watched = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)
        self.set_header("Cache-Control", "no-store")
        self.write(self.plugin.figures(self.get_argument("known", "").split(",")))
