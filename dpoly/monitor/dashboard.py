"""The page at /dpoly on dask's dashboard.

dask has no public way to add a page. This plugin adds routes to the scheduler's Tornado application,
and is the only code that relies on that. If it fails, training goes on without the page.
"""

import json
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from distributed import Client, SchedulerPlugin
from tornado.web import RedirectHandler, RequestHandler

from dpoly.errors import ClusterError
from dpoly.monitor.page import render, run_figures
from dpoly.monitor.record import Record

TOPIC = "dpoly"
KEPT_RUNS, KEPT_RECORDS = 20, 2000


class Runs(SchedulerPlugin):
    """Keeps the recent runs on the scheduler, from the events that their drivers log."""

    name = "dpoly-dashboard"
    idempotent = True

    def __init__(self) -> None:
        self.runs: dict[str, dict[str, Any]] = {}

    async def start(self, scheduler: Any) -> None:
        routes = [
            (r"/dpoly", _Page),
            (r"/dpoly/", RedirectHandler, {"url": "../dpoly", "permanent": False}),
            (r"/dpoly/runs\.json", _Figures, {"runs": self.runs}),
        ]
        scheduler.http_application.add_handlers(".*", routes)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC:
            return
        run = self.runs.setdefault(msg["id"], {"records": []})
        run.update({key: value for key, value in msg.items() if key != "record"})
        if "record" in msg:
            records = [*run["records"], msg["record"]]
            run["records"] = records if len(records) <= KEPT_RECORDS else records[:2] + records[2::2]
        for ended in [key for key, run in self.runs.items() if run.get("status") != "running"][:-KEPT_RUNS]:
            del self.runs[ended]

    def remove_client(self, scheduler: Any, client: str) -> None:
        for run in self.runs.values():
            if run.get("client") == client and run["status"] == "running":
                run["status"] = "driver lost"


class _Page(RequestHandler):
    def get(self) -> None:
        self.write(render())


class _Figures(RequestHandler):
    def initialize(self, runs: dict[str, dict[str, Any]]) -> None:
        self.runs = runs

    def get(self) -> None:
        self.write({"runs": [run_figures(run) for run in reversed(self.runs.values())]})


@contextmanager
def published(
    client: Client, ask: Callable[..., Any], name: str, settings: dict[str, Any]
) -> Iterator[Callable[[Record], None]]:
    """An observer that shows a run on the page. `ask(method, *args)` calls the client with a time limit."""
    run, working = uuid.uuid4().hex, True

    def attempt(method: Callable[..., Any], *args: Any) -> None:
        nonlocal working
        try:
            if working:
                ask(method, *args)
        except Exception as error:  # whatever this or a future dask raises
            working = False
            if not isinstance(error, ClusterError):  # a lost scheduler is the engine's to report
                warnings.warn(f"The /dpoly page is not available ({error}). Training goes on.", stacklevel=1)

    def send(**news: Any) -> None:
        attempt(client.log_event, TOPIC, {"id": run, **news})

    attempt(client.register_plugin, Runs())
    plain = json.loads(json.dumps(settings, default=str))
    send(name=name, status="running", settings=plain, client=client.id, started=time.time())
    try:
        yield lambda record: send(record=asdict(record))
    except BaseException as error:
        send(status="interrupted" if isinstance(error, KeyboardInterrupt) else f"failed: {error}")
        raise
    send(status="finished")
