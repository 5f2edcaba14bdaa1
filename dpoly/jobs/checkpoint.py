"""Saving a running fit to a checkpoint, and resuming from one.

A checkpoint holds the best model so far and the solver's state. The state's networks are saved in terms of
the unwhitened features, so they stay valid if the resumed fit whitens the features differently.
"""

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

# Saves are spaced so that they take at most this fraction of a fit's time.
TIME_SHARE = 0.05
# These settings may differ between a checkpoint and the fit that resumes from it. `impute` is among them
# because the checkpoint stores the values that replace missing ones.
MAY_CHANGE = ("device", "max_seconds", "impute")


@dataclass(frozen=True)
class Saved:
    """The contents of a checkpoint file.

    `checksum` identifies the training rows, and `model` is the best model so far. Either may be None in a
    checkpoint of an older format.
    """

    parameters: dict[str, Any]
    checksum: int | None
    model: Model | None
    state: State
    records: list[Record]
    layers: LayerState | None


@dataclass(frozen=True)
class Resumed:
    """The state from which a fit resumes, with its networks converted to that fit's whitened coordinates."""

    state: State
    records: list[Record]
    layers: LayerState | None

    @property
    def step(self) -> int:
        return self.state.step + (self.layers.rounds if self.layers else 0)


class Checkpoints:
    """A folder to which a fit saves checkpoints, and from which it resumes.

    With `rescue`, nothing is read, and a checkpoint is written only if the fit is interrupted or fails.

    The attribute `settings` holds the settings to fit with: the user's, with the checkpoint's values in place
    of those left as "auto".
    """

    def __init__(self, folder: Location, settings: Settings, rescue: bool = False) -> None:
        self.folder, self._file, self._rescue = folder, f"{folder}/{CHECKPOINT_FILE}", rescue
        self._latest: tuple[Loaded, State, list[Record], LayerState | None, Mixed | None] | None = None
        self._due, self._failing = 0.0, False
        self.saved, self.settings = (None, settings) if rescue else self._read(settings)

    @property
    def encoding(self) -> Encoding | None:
        """The feature encoding of the saved fit. A resumed fit must reuse it, because the saved networks
        depend on it.
        """
        return self.saved.model.encoding if self.saved and self.saved.model else None

    @property
    def has_layers(self) -> bool:
        """Whether the saved fit had started training its product layers."""
        return bool(self.saved and self.saved.layers)

    def resume(self, data: Loaded) -> Resumed | None:
        """Return the saved state, or None if there is none. Refuse a checkpoint that was made from other data."""
        if self.saved is None:
            return None
        state, checksum = _at_resuming_stage(self.saved.state, data.plan), self.saved.checksum
        # A checkpoint without a checksum is accepted if its network predicts this data better than a
        # constant.
        if checksum != data.checksum and (
            checksum is not None or not _beats_constant(state.chosen.network, data.problem)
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
        """Remember the fit's latest state, and save it if a save is due.

        The final state of the GECO network, and that of the product layers, is saved without waiting.
        """
        if not state.step:
            return
        self._latest = data, state, list(records), layers, mixed
        if not self._rescue and (time.monotonic() >= self._due or records[-1].phase == "done"):
            self._save_and_go_on()

    def _save_and_go_on(self) -> None:
        """Save a checkpoint and schedule the next. A failure to save gives a warning, and does not stop the fit."""
        start = time.monotonic()
        try:
            self._save()
            self._failing = False
        except DpolyError as error:
            reason = str(error)
            # `Kept` means that the failed write left a local copy of the file. The copy is deleted, because
            # one for each failed save would fill the disk.
            if isinstance(error, Kept):
                reason = error.reason
                with tidying(error.kept):
                    Path(error.kept).unlink()
            if not self._failing:
                warnings.warn(f"{reason} The fit goes on, and tries again after later steps.", stacklevel=1)
            self._failing = True
        self._due = start + (time.monotonic() - start) / TIME_SHARE

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Save the latest state if the enclosed fit is interrupted, or loses its cluster, its storage or its memory.

        The exception is raised again, with a note that tells the user how to resume.
        """
        try:
            yield
        except (KeyboardInterrupt, ClusterError, StorageError, OSError, MemoryError) as error:
            try:
                if self._latest is not None:
                    self._save()
            # The checkpoint folder may be on the storage that has just failed. The file is then kept in
            # another place, which the note names.
            except Kept as failure:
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
        """Return any saved checkpoint and the settings to resume with. Refuse a checkpoint made with other settings."""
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
        # The automatic number of shares (parallel parts of stochastic descent) depends on the cluster. The
        # saved number is reused, so that resuming on another cluster continues the same fit.
        if settings.shares == "auto" and saved.model and (shares := saved.model.result.get("shares")):
            taken["shares"] = shares
        return saved, replace(settings, **taken)

    def refusal(self, reason: str) -> DpolyError:
        return DpolyError(
            f"The checkpoint in {self.folder} was made {reason}. Remove it, or name another folder."
        )


def _beats_constant(network: Network, problem: Problem) -> bool:
    """Return whether a network on the unwhitened features has a lower training loss than a constant prediction."""
    constant = constant_state(problem).chosen.network
    if network.affine().layer.shape != constant.layer.shape:
        return False
    return problem.loss_and_gradient(problem.to_z(network))[0] < problem.loss_and_gradient(constant)[0]


def _compared(settings: Settings) -> dict[str, Any]:
    """Return the settings that must match between a checkpoint and a resumed fit, as JSON values."""
    parameters = json.loads(json.dumps(settings.parameters(), default=np.generic.item))
    return {name: value for name, value in parameters.items() if name not in MAY_CHANGE}


def _parse(content: dict[str, Any]) -> Saved:
    """Build a `Saved` from the content of a checkpoint file, which may have an older format."""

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


def _at_resuming_stage(state: State, plan: Plan) -> State:
    """Return the saved state with its `stage` set to the stage of `plan` at which the fit should resume.

    A fit that ran out of time continues, and one that had finished stays finished. A checkpoint of an older
    format records no stage. It resumes at the first stage of the same phase that allows the degree of its
    neurons and uses about as many rows or more.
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
    # A `Walk` stage multiplies the penalty by a factor before each trial. The stage's factors are divided out
    # here, so that its first trial uses exactly the saved penalty.
    if isinstance(rule := stage.rule, Walk):
        start = trial.penalty.times(1 / stage.penalty_factor)
        trial = replace(trial, penalty=replace(start, **{rule.term: getattr(start, rule.term) / rule.factor}))
    return replace(state, chosen=trial, latest=trial, phase=stage.phase, stage=index)
