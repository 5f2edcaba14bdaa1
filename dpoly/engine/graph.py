"""Builds dask task graphs in which each task has a readable name and is pinned to one worker."""

import itertools
import uuid
from collections.abc import Callable
from typing import Any

import dask.config
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import Client, Future

from dpoly.engine.census import PREFIX

Key = tuple[str, int]


class Graph:
    """A dask task graph under construction, which `submit` sends to the scheduler in one message."""

    def __init__(self) -> None:
        self.tasks: dict[Key, Task] = {}
        self.workers: dict[Key, str] = {}
        self._token, self._count = uuid.uuid4().hex, itertools.count()

    def key(self, name: str) -> Key:
        return f"{PREFIX}{name}-{self._token}", next(self._count)

    def add(self, name: str | Key, worker: str, function: Callable[..., Any], *args: Any) -> Key:
        """Add the task `function(*args)`, pinned to `worker`, and return the task's key."""
        key = self.key(name) if isinstance(name, str) else name
        self.tasks[key], self.workers[key] = Task(key, function, *args), worker
        return key

    def submit(self, client: Client, keys: list[Key]) -> list[Future]:
        layer = MaterializedLayer(self.tasks, annotations={"workers": self.workers.get})
        with quiet_graphs():
            return client.get(HighLevelGraph({self._token: layer}, {self._token: set()}), keys, sync=False)


def quiet_graphs() -> dask.config.set:
    """Return a context that turns off dask's large-graph warning and its recording of the caller's code.

    dask warns because large graphs tend to repeat data, but dpoly's graphs hold their parameters only once.
    """
    quiet = {"admin.large-graph-warning-threshold": "1TB", "diagnostics.computations.nframes": 0}
    return dask.config.set({f"distributed.{key}": value for key, value in quiet.items()})


def task_name(function: Callable[..., Any]) -> str:
    """Return the name for tasks that run `function`, looking through any `functools.partial` wrappers."""
    while hasattr(function, "func"):
        function = function.func
    return function.__name__.strip("_").replace("_", "-")
