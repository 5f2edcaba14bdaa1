"""Checkpoints: the solver's state, kept on the raw features so that it outlives any whitening."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dpoly.errors import ClusterError, DpolyError
from dpoly.files import Location, check_target, filesystem
from dpoly.geco.problem import Problem
from dpoly.geco.settings import Settings
from dpoly.geco.state import State, Trial
from dpoly.models.archive import read_archive, write_archive
from dpoly.models.network import Network
from dpoly.monitor.record import Record

FORMAT = 1
FILE = "checkpoint.dpoly"
TIME_SHARE = 0.05  # of a fit, at most, goes into saving


@dataclass(frozen=True)
class Saved:
    parameters: dict[str, Any]
    data: int
    state: State
    records: list[Record]


class Checkpoints:
    """A folder that a fit saves to and resumes from. With `rescue`, it is written only if the fit is cut off."""

    def __init__(self, folder: Location, settings: Settings, rescue: bool = False) -> None:
        self.folder, self._file, self._rescue = folder, f"{folder}/{FILE}", rescue
        self._parameters = json.loads(json.dumps(settings.parameters(), default=np.generic.item))
        del self._parameters["device"]
        self._latest: tuple[Problem, State, list[Record]] | None = None
        self._due = 0.0
        self.saved = None if rescue else self._read()

    def resume(self, problem: Problem) -> Saved | None:
        """The saved state, if there is one. Refuses one that was made from other data."""
        if self.saved is None:
            return None
        if self.saved.data != problem.summary.checksum:
            raise self._refusal("from other data")
        return replace(self.saved, state=self.saved.state.with_networks(problem.to_z))

    def offer(self, problem: Problem, state: State, records: list[Record]) -> None:
        self._latest = problem, state, list(records)
        if not self._rescue and (time.monotonic() >= self._due or state.phase == "done"):
            self._save()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """If the fit is interrupted or loses its cluster, save its last state and say so."""
        try:
            yield
        except (KeyboardInterrupt, ClusterError) as error:
            if self._latest is not None:
                self._save()
            if self._latest is not None or self.saved is not None:
                how = f"with --checkpoint {self.folder}" if self._rescue else "again"
                error.add_note(f"A checkpoint is in {self.folder}. To resume, run the same command {how}.")
            raise

    def _save(self) -> None:
        assert self._latest is not None
        (problem, state, records), start = self._latest, time.monotonic()
        check_target(self._file, overwrite=True)
        saved = Saved(self._parameters, problem.summary.checksum, state.with_networks(problem.to_x), records)
        write_archive(self._file, "checkpoint", FORMAT, asdict(saved))
        self._due = start + (time.monotonic() - start) / TIME_SHARE

    def _read(self) -> Saved | None:
        check_target(self._file, overwrite=True)
        fs, path = filesystem(self._file)
        if not fs.exists(path):
            return None
        saved = read_archive(self._file, {"checkpoint": (FORMAT, _parse)})
        for name, value in saved.parameters.items():
            if self._parameters.get(name) != value:
                raise self._refusal(
                    f"with other settings ({name} was {value!r}, and is {self._parameters.get(name)!r})"
                )
        return saved

    def _refusal(self, reason: str) -> DpolyError:
        return DpolyError(
            f"The checkpoint in {self.folder} was made {reason}. Remove it, or name another folder."
        )


def _parse(data: dict[str, Any]) -> Saved:
    state = {**data["state"], "network": Network(**data["state"]["network"])}
    for name in ("latest", "chosen", "best"):
        if trial := state[name]:
            state[name] = Trial(**{**trial, "networks": tuple(Network(**n) for n in trial["networks"])})
    return Saved(data["parameters"], data["data"], State(**state), [Record(**r) for r in data["records"]])
