"""Checkpoints: a fit's best model so far, and its state on the raw features, which outlives any whitening."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dpoly.errors import ClusterError, DpolyError, StorageError
from dpoly.files import Location, check_target, filesystem
from dpoly.geco.loop import constant_state
from dpoly.geco.plan import FREQUENCY_POWERS, Plan
from dpoly.geco.problem import Problem
from dpoly.geco.rules import Walk
from dpoly.geco.settings import Settings
from dpoly.geco.state import Penalty, Progress, State, Trial, Validation
from dpoly.jobs.load import Loaded
from dpoly.models.archive import read_archive, write_archive
from dpoly.models.model import CHECKPOINT_FILE, CHECKPOINT_FORMAT
from dpoly.models.network import Network
from dpoly.monitor.record import Record

TIME_SHARE = 0.05  # At most this share of a fit's time goes into saving.
# A fit may resume with other values of these settings. What `impute` changes shows in the checksum of the data.
MAY_CHANGE = ("device", "max_seconds", "impute")


@dataclass(frozen=True)
class Saved:
    """`state_in` gives the saved state at its place in a plan."""

    format: int
    parameters: dict[str, Any]
    checksum: int
    state_in: Callable[[Plan], State]
    records: list[Record]
    rows_checksum: int | None


@dataclass(frozen=True)
class Resumed:
    state: State
    records: list[Record]


class Checkpoints:
    """A folder that a fit saves to and resumes from. With `rescue`, it is written only if the fit is cut off."""

    def __init__(self, folder: Location, settings: Settings, rescue: bool = False) -> None:
        self.folder, self._file, self._rescue = folder, f"{folder}/{CHECKPOINT_FILE}", rescue
        parameters = json.loads(json.dumps(settings.parameters(), default=np.generic.item))
        self._parameters = {name: value for name, value in parameters.items() if name not in MAY_CHANGE}
        self._latest: tuple[Loaded, State, list[Record]] | None = None
        self._due = 0.0
        self.saved = None if rescue else self._read()

    def resume(self, data: Loaded) -> Resumed | None:
        """The saved state, if there is one. Refuses one that was made from other data."""
        if self.saved is None:
            return None
        state = self.saved.state_in(data.plan)
        same_blocks = self.saved.checksum == data.checksum[int(self.saved.format == 1)]
        if not same_blocks and self.saved.rows_checksum != data.checksum[2]:
            # Format 1 hashed amounts after scaling them, which another processor may round differently.
            unsure = self.saved.format == 1 and data.targets.classes is None
            if not (unsure and _predicts(state.chosen.network, data.problem)):
                raise self._refusal("from other data")
            warnings.warn(
                f"The checkpoint in {self.folder} was made on another processor, or from similar data. The fit "
                "goes on from its network.",
                stacklevel=1,
            )
        return Resumed(state.with_networks(data.problem.to_z), self.saved.records)

    def offer(self, data: Loaded, state: State, records: list[Record]) -> None:
        if not state.step:
            return
        self._latest = data, state, list(records)
        if not self._rescue and (time.monotonic() >= self._due or state.phase == "done"):
            self._save()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """If the fit is interrupted or loses its cluster or its storage, save its last state and say so."""
        try:
            yield
        except (KeyboardInterrupt, ClusterError, StorageError, OSError, MemoryError) as error:
            try:
                if self._latest is not None:
                    self._save()
            except (DpolyError, OSError) as failure:  # The checkpoint may be on the storage that has failed.
                error.add_note(f"No checkpoint could be saved. {failure}")
                raise error from None
            if self._latest is not None or self.saved is not None:
                how = f"with --checkpoint {self.folder}" if self._rescue else "again"
                error.add_note(f"A checkpoint is in {self.folder}. To resume, run the same command {how}.")
            raise

    def _save(self) -> None:
        assert self._latest is not None
        (data, state, records), start = self._latest, time.monotonic()
        check_target(self._file, overwrite=True)
        saved = asdict(state.with_networks(data.problem.to_x))
        for name in ("chosen", "latest"):
            saved[name]["penalty"] = getattr(state, name).penalty.finite()
        content = {
            "parameters": self._parameters,
            "data": data.checksum[0],
            "rows": data.checksum[2],
            "model": data.model(state).content(),
            "state": saved,
            "records": [asdict(record) for record in records],
        }
        write_archive(self._file, "checkpoint", CHECKPOINT_FORMAT, content, overwrite=True)
        self._due = start + (time.monotonic() - start) / TIME_SHARE

    def _read(self) -> Saved | None:
        check_target(self._file, overwrite=True)
        fs, path = filesystem(self._file)
        if not fs.exists(path):
            return None
        saved = read_archive(self._file, {"checkpoint": (CHECKPOINT_FORMAT, _parse)})
        for name, now in self._parameters.items():
            if (value := saved.parameters.get(name, Settings.declared()[name].default)) != now:
                raise self._refusal(f"with other settings ({name} was {value!r}, and is {now!r})")
        return saved

    def _refusal(self, reason: str) -> DpolyError:
        return DpolyError(
            f"The checkpoint in {self.folder} was made {reason}. Remove it, or name another folder."
        )


def _predicts(network: Network, problem: Problem) -> bool:
    """Whether a network on the features has a lower loss than a constant."""
    constant = constant_state(problem).chosen.network
    if network.affine().layer.shape != constant.layer.shape:
        return False
    return problem.loss_and_gradient(problem.to_z(network))[0] < problem.loss_and_gradient(constant)[0]


def _parse(content: dict[str, Any]) -> Saved:
    state_in = (_format_1 if content["format"] == 1 else _format_2)(content["state"], content["parameters"])
    records = [Record(**record) for record in content["records"]]
    return Saved(
        content["format"], content["parameters"], content["data"], state_in, records, content.get("rows")
    )


def _format_2(saved: dict[str, Any], parameters: dict[str, Any]) -> Callable[[Plan], State]:
    def trial(fields: dict[str, Any]) -> Trial:
        penalty = Penalty(
            **{term: math.inf if value is None else value for term, value in fields["penalty"].items()}
        )
        networks = tuple(Network(**network) for network in fields["networks"])
        validation = fields["validation"] and Validation(**fields["validation"])
        return Trial(
            **{
                **fields,
                "penalty": penalty,
                "networks": networks,
                "progress": Progress(**fields["progress"]),
                "validation": validation,
            }
        )

    validated = saved["validated"] and Network(**saved["validated"])
    state = State(
        **{
            **saved,
            "chosen": trial(saved["chosen"]),
            "latest": trial(saved["latest"]),
            "validated": validated,
        }
    )

    def state_in(plan: Plan) -> State:
        """A fit that ran out of time goes on, and one that has ended stays so."""
        if state.stop_reason in (None, "max_seconds"):
            return replace(state, stage=min(state.stage, len(plan.stages) - 1), stop_reason=None)
        return replace(state, stage=len(plan.stages))

    return state_in


def _format_1(saved: dict[str, Any], parameters: dict[str, Any]) -> Callable[[Plan], State]:
    """Format 1 counted the stages of another schedule. Its networks and its penalty carry over."""
    searching = saved["phase"] == "search"
    best = searching and saved["chosen"] or {**saved, "networks": [saved["network"]]}
    networks = tuple(Network(**network) for network in best["networks"])
    degree = (
        3 if any(network.n_cubes for network in networks) or not searching and parameters["depth"] == 3 else 2
    )
    penalty = Penalty(best["ridge"], best["alpha"], best["alpha"], FREQUENCY_POWERS[0]).up_to(degree)

    def state_in(plan: Plan) -> State:
        """The first stage of the same phase that admits the network's units, and has at least its rows."""
        suitable = (
            i
            for i, stage in enumerate(plan.stages)
            if isinstance(stage.rule, Walk) == searching == (stage.phase == "search")
            and stage.degree >= (degree if parameters["n_neurons"] else 1)
            and stage.rows >= 0.9 * saved["rows"]
        )
        index = next(suitable, len(plan.stages) - 1)
        stage, start = plan.stages[index], penalty
        if isinstance(stage.rule, Walk):  # Its first trial is then at the saved penalty.
            start = penalty.times(1 / stage.penalty_factor)
            start = replace(start, **{stage.rule.term: getattr(start, stage.rule.term) / stage.rule.factor})
        trial = Trial(start, networks)
        return State(trial, trial, stage.phase, saved["step"], index)

    return state_in
