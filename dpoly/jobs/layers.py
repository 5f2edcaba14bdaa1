"""The part of a fit that follows GECO's: product layers are trained, recorded and saved as they go."""

import sys
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, cast

from dpoly.engine.share import one_blas_thread
from dpoly.geco.state import State
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import blind_networks
from dpoly.jobs.load import Loaded
from dpoly.jobs.log import Log
from dpoly.jobs.warm_start import Warm
from dpoly.layers.mixing import Mixed
from dpoly.layers.plan import COMPILER_SECONDS, LOOP_SECONDS, Plan
from dpoly.layers.state import LayerState, Score
from dpoly.models.deep import Deep
from dpoly.models.network import Network
from dpoly.models.products import Stack

RECORDED_SHARE = 0.02  # A round is recorded once the layers' work has advanced by this share.


@dataclass(frozen=True)
class Layered:
    """`networks` are GECO's for the first validation splits. `mixed` is None where no layers are kept."""

    state: LayerState | None = None
    networks: tuple[Network, ...] = ()
    mixed: Mixed | None = None
    finished: bool = True

    @property
    def rounds(self) -> int:
        return self.state.rounds if self.state else 0


def train_layers(
    data: Loaded,
    plan: Plan,
    state: State,
    saved: LayerState | None,
    iterations: int,
    warm: Warm | None,
    log: Log,
    checkpoints: Checkpoints | None,
) -> Layered:
    """`state` is GECO's last, and `saved` the layers' from a checkpoint. The fit took `iterations`.

    The stacks of a `warm` start are trained onward, and any others are searched for.
    """
    problem, run = data.problem, log.run
    startup = LOOP_SECONDS * ("dpoly.layers.compiled" not in sys.modules) + COMPILER_SECONDS * (
        "numba" not in sys.modules
    )
    has_time = monotonic() + startup < problem.deadline
    if not saved and not (has_time and state.step and (plan.anneals or state.stop_reason != "max_seconds")):
        return Layered(finished=False)
    if not (
        networks := (state.chosen.network,) if warm else blind_networks(data, state, True, iterations, False)
    ):
        return Layered(saved, finished=False)
    # This loads Numba, which a fit without layers need not wait for.
    from dpoly.layers import loop, onward
    from dpoly.layers.work import Work

    curves, lineage = data.prepared.coding.encoding.curves, warm and warm.model.lineage or {}
    if warm and not saved:
        weight = warm.model.result["mix"]["network"]
        saved = onward.first_state(
            lineage["stacks"], lineage["noise"], weight, warm.places, curves, data.shape.width
        )
    plan = replace(plan, recipes=saved.recipes) if saved else plan
    saved = saved.reopened() if saved and saved.hurried and has_time else saved
    run.stage, run.activity = run.stages, "training product layers"
    since, recorded = (monotonic(), run.progress or 0.0), -1.0
    with one_blas_thread():
        work = Work(problem, plan, networks, curves, data.deviation, saved)
        if warm:
            states = onward.run(
                work,
                _earlier_stacks(warm, data, work.constant),
                lineage["stacks"],
                warm.lost,
                data.settings.seed,
            )
        for reached in states if warm else loop.run(work, data.settings.seed):
            run.advance(since[1] + (1 - since[1]) * reached.done, since, problem.deadline)
            if checkpoints:
                checkpoints.offer(data, state, run.records, reached)
            if (
                recorded + RECORDED_SHARE <= reached.done or plan.anneals and reached.score
            ) and reached.done < 1:
                figures = {
                    "step": state.step + reached.rounds,
                    "rows": round(plan.rows),
                    "layers": plan.layers,
                }
                log.add(log.record("layers", **figures, **_figures(reached.score)))
                recorded = reached.done
        mixed = onward.result(work, reached, lineage["stacks"]) if warm else loop.result(work, reached)
        return Layered(reached, networks, mixed, reached.done == 1 and not reached.hurried)


def _earlier_stacks(warm: Warm, data: Loaded, constant: Any) -> list[Stack]:
    """Each as it would be in this fit: on its centre, for its coded targets less their `constant`, and with the
    weight 1."""
    function, scale, stacks = cast(Deep, warm.function), data.targets.scale, []
    for stack, note in zip(function.stacks, (warm.model.lineage or {})["stacks"], strict=True):
        stack = replace(
            stack, bias=stack.bias + stack.layer @ (data.problem.whitening.mean - function.center)
        )
        stacks.append(
            stack.scaled(1 / note["weight"] / scale, (note["base"] - data.targets.offset) / scale - constant)
        )
    return stacks


def _figures(score: Score | None) -> dict[str, Any]:
    if score is None:
        return {}
    return {
        "validation_loss": score.loss,
        "validation_error": score.error,
        "validation_score": 1 - (score.relative if score.error is None else score.error),
    }
