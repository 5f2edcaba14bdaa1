"""Checkpoints: a fit's best model so far, and its state on the raw features, which outlives any whitening."""

import json
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dpoly import migrations
from dpoly.errors import ClusterError, DpolyError, StorageError
from dpoly.files import Kept, Location, check_target, filesystem, tidying
from dpoly.geco.loop import constant_state
from dpoly.geco.plan import Plan
from dpoly.geco.problem import Problem
from dpoly.geco.rules import Walk
from dpoly.geco.settings import Settings
from dpoly.geco.state import Penalty, Progress, State, Trial, Validation
from dpoly.jobs.load import Loaded
from dpoly.layers.mixing import Mixed
from dpoly.layers.state import LayerState
from dpoly.models.archive import read_archive, write_archive
from dpoly.models.encoding import Encoding
from dpoly.models.model import CHECKPOINT_FILE, Model
from dpoly.models.network import Network
from dpoly.monitor.record import Record

TIME_SHARE = 0.05  # At most this share of a fit's time goes into saving.
# A fit may resume with other values of these settings. A checkpoint keeps its own fills.
MAY_CHANGE = ("device", "max_seconds", "impute")


@dataclass(frozen=True)
class Saved:
    """`checksum` is that of the rows, and `model` the best so far. An early checkpoint may lack either."""

    parameters: dict[str, Any]
    checksum: int | None
    model: Model | None
    state: State
    records: list[Record]
    layers: LayerState | None


@dataclass(frozen=True)
class Resumed:
    state: State
    records: list[Record]
    layers: LayerState | None

    @property
    def step(self) -> int:
        return self.state.step + (self.layers.rounds if self.layers else 0)


class Checkpoints:
    """A folder that a fit saves to and resumes from. With `rescue`, it is written only if the fit is cut off.

    `settings` are those to fit with. Where the user has left one to "auto", they have that of the checkpoint.
    """

    def __init__(self, folder: Location, settings: Settings, rescue: bool = False) -> None:
        self.folder, self._file, self._rescue = folder, f"{folder}/{CHECKPOINT_FILE}", rescue
        self._latest: tuple[Loaded, State, list[Record], LayerState | None, Mixed | None] | None = None
        self._due, self._failing = 0.0, False
        self.saved, self.settings = (None, settings) if rescue else self._read(settings)

    @property
    def encoding(self) -> Encoding | None:
        """That of the saved fit, which its networks need."""
        return self.saved.model.encoding if self.saved and self.saved.model else None

    @property
    def has_layers(self) -> bool:
        """Whether the saved fit had got as far as its product layers."""
        return bool(self.saved and self.saved.layers)

    def resume(self, data: Loaded) -> Resumed | None:
        """The saved state, if there is one. Refuses one that was made from other data."""
        if self.saved is None:
            return None
        state, checksum = _placed(self.saved.state, data.plan), self.saved.checksum
        if checksum != data.checksum and (
            checksum is not None or not _predicts(state.chosen.network, data.problem)
        ):
            raise self.refusal("from other data")
        return Resumed(state.with_networks(data.problem.to_z), self.saved.records, self.saved.layers)

    def offer(
        self,
        data: Loaded,
        state: State,
        records: list[Record],
        layers: LayerState | None = None,
        mixed: Mixed | None = None,
    ) -> None:
        """A state is saved when a save is due, and at once if it ends GECO's fit or that of the layers."""
        if not state.step:
            return
        self._latest = data, state, list(records), layers, mixed
        if not self._rescue and (time.monotonic() >= self._due or records[-1].phase == "done"):
            self._save_and_go_on()

    def _save_and_go_on(self) -> None:
        """A checkpoint that cannot be saved must not cost the fit that it is meant to protect."""
        start = time.monotonic()
        try:
            self._save()
            self._failing = False
        except DpolyError as error:
            reason = str(error)
            if isinstance(error, Kept):  # A copy for each step would fill the disk.
                reason = error.reason
                with tidying(error.kept):
                    Path(error.kept).unlink()
            if not self._failing:
                warnings.warn(f"{reason} The fit goes on, and tries again after later steps.", stacklevel=1)
            self._failing = True
        self._due = start + (time.monotonic() - start) / TIME_SHARE

    @contextmanager
    def guard(self) -> Iterator[None]:
        """If the fit is interrupted or loses its cluster or its storage, save its last state and say so."""
        try:
            yield
        except (KeyboardInterrupt, ClusterError, StorageError, OSError, MemoryError) as error:
            try:
                if self._latest is not None:
                    self._save()
            except Kept as failure:  # The checkpoint may be on the storage that has failed.
                error.add_note(
                    f"{failure.reason} A checkpoint is in {failure.kept}. To resume, move it to "
                    f"DIR/{CHECKPOINT_FILE} and run the same command with --checkpoint DIR."
                )
                raise error from None
            except DpolyError as failure:
                error.add_note(f"No checkpoint could be saved. {failure}")
                raise error from None
            if self._latest is not None or self.saved is not None:
                how = f"with --checkpoint {self.folder}" if self._rescue else "again"
                error.add_note(f"A checkpoint is in {self.folder}. To resume, run the same command {how}.")
            raise

    def _save(self) -> None:
        assert self._latest is not None
        data, state, records, layers, mixed = self._latest
        saved = asdict(state.with_networks(data.problem.to_x))
        for name in ("chosen", "latest", "searched"):
            if trial := getattr(state, name):
                saved[name]["penalty"] = trial.penalty.finite()
        model = data.model(state, mixed)
        if layers:
            reason = state.stop_reason if layers.done == 1 else None
            model = replace(
                model, result=model.result | {"steps": state.step + layers.rounds, "stop_reason": reason}
            )
        content = {
            "parameters": _compared(self.settings),
            "rows": data.checksum,
            "model": model.content(),
            "state": saved,
            "layers": layers and asdict(layers),
            "records": [asdict(record) for record in records],
        }
        write_archive(self._file, "checkpoint", migrations.FORMAT, content, overwrite=True)

    def _read(self, settings: Settings) -> tuple[Saved | None, Settings]:
        check_target(self._file, overwrite=True)
        fs, path = filesystem(self._file)
        if not fs.exists(path):
            return None, settings
        saved, taken = read_archive(self._file, {"checkpoint": (migrations.FORMAT, _parse)}), {}
        for name, now in _compared(settings).items():
            if (value := saved.parameters.get(name, Settings.declared()[name].default)) == now:
                continue
            if now != "auto" or name not in ("n_neurons", "depth", "solver", "curves", "layers", "shares"):
                raise self.refusal(f"with other settings ({name} was {value!r}, and is {now!r})")
            taken[name] = value
        # Another cluster would choose another number.
        if settings.shares == "auto" and saved.model and (shares := saved.model.result.get("shares")):
            taken["shares"] = shares
        return saved, replace(settings, **taken)

    def refusal(self, reason: str) -> DpolyError:
        return DpolyError(
            f"The checkpoint in {self.folder} was made {reason}. Remove it, or name another folder."
        )


def _predicts(network: Network, problem: Problem) -> bool:
    """Whether a network on the features has a lower loss than a constant."""
    constant = constant_state(problem).chosen.network
    if network.affine().layer.shape != constant.layer.shape:
        return False
    return problem.loss_and_gradient(problem.to_z(network))[0] < problem.loss_and_gradient(constant)[0]


def _compared(settings: Settings) -> dict[str, Any]:
    parameters = json.loads(json.dumps(settings.parameters(), default=np.generic.item))
    return {name: value for name, value in parameters.items() if name not in MAY_CHANGE}


def _parse(content: dict[str, Any]) -> Saved:
    def trial(fields: dict[str, Any]) -> Trial:
        parsed: dict[str, Any] = {
            "penalty": Penalty(
                **{term: math.inf if value is None else value for term, value in fields["penalty"].items()}
            ),
            "networks": tuple(Network(**network) for network in fields["networks"]),
            "progress": Progress(**fields["progress"]),
            "validation": fields["validation"] and Validation(**fields["validation"]),
        }
        return Trial(**fields | parsed)

    content = migrations.checkpoint(content, content["format"])
    saved, records = content["state"], [Record(**record) for record in content["records"]]
    state = State(
        **saved | {name: saved[name] and trial(saved[name]) for name in ("chosen", "latest", "searched")}
    )
    return Saved(
        content["parameters"],
        content["rows"],
        content["model"] and Model.from_content(content["model"]),
        state,
        records,
        content["layers"] and LayerState.from_json(content["layers"]),
    )


def _placed(state: State, plan: Plan) -> State:
    """The state at its stage of the plan. A fit that ran out of time goes on, and one that has ended stays so.

    A state that names no stage goes to the first of its phase that admits its units, and has at least its rows.
    """
    if state.stop_reason not in (None, "max_seconds"):
        return replace(state, stage=len(plan.stages))
    if state.stage is not None:
        return replace(state, stage=min(state.stage, len(plan.stages) - 1), stop_reason=None)
    trial, searching = state.chosen, state.phase == "search"
    degree = min(2 + math.isfinite(trial.penalty.cubes), max(stage.degree for stage in plan.stages))
    suitable = (
        i
        for i, stage in enumerate(plan.stages)
        if isinstance(stage.rule, Walk) == searching == (stage.phase == "search")
        and stage.degree >= degree
        and stage.rows >= 0.9 * trial.rows
    )
    stage = plan.stages[index := next(suitable, len(plan.stages) - 1)]
    if isinstance(rule := stage.rule, Walk):  # Its first trial is then at the saved penalty.
        start = trial.penalty.times(1 / stage.penalty_factor)
        trial = replace(trial, penalty=replace(start, **{rule.term: getattr(start, rule.term) / rule.factor}))
    return replace(state, chosen=trial, latest=trial, phase=stage.phase, stage=index)
