"""The second part of a fit, which trains product layers after the shallow GECO network has been fitted.

A stack is one deep model made of product layers. The final model is a weighted sum (the mix) of the GECO
network and the stacks. This module runs the training in `dpoly.layers`, logs its progress and saves
checkpoints.
"""

import sys
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, cast

from dpoly.engine.share import one_blas_thread
from dpoly.geco.state import State
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import twin_networks
from dpoly.jobs.load import Loaded
from dpoly.jobs.log import Log
from dpoly.jobs.warm_start import Warm
from dpoly.layers.mixing import Mixed
from dpoly.layers.plan import COMPILER_SECONDS, LOOP_SECONDS, Plan
from dpoly.layers.state import LayerState, Score
from dpoly.models.deep import Deep
from dpoly.models.network import Network
from dpoly.models.products import Stack

# A progress record is logged each time the training of the layers has advanced by this fraction of its total
# work.
RECORDED_SHARE = 0.02


@dataclass(frozen=True)
class Layered:
    """The result of training product layers.

    `networks` has a GECO network for each of the first validation splits, fitted without that split's
    validation rows. `mixed` holds the stacks and their weights, and is None if no layers are kept. `finished`
    is False if the time limit prevented or shortened the training.
    """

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
    """Train product layers to go with the fitted GECO network.

    `state` is the final state of the GECO fit, which took `iterations` solver iterations. `saved` is the
    state of the layers from a checkpoint, if any. With `warm`, the earlier model's stacks are trained
    further. Otherwise new stacks are trained and selected on validation rows.
    """
    problem, run = data.problem, log.run
    # Estimate the seconds needed to import Numba and the compiled loops, if they are not loaded yet.
    startup = LOOP_SECONDS * ("dpoly.layers.compiled" not in sys.modules) + COMPILER_SECONDS * (
        "numba" not in sys.modules
    )
    has_time = monotonic() + startup < problem.deadline
    if not saved and not (has_time and state.step and (plan.anneals or state.stop_reason != "max_seconds")):
        return Layered(finished=False)
    if not (
        networks := (state.chosen.network,) if warm else twin_networks(data, state, True, iterations, False)
    ):
        return Layered(saved, finished=False)
    # These modules import Numba, which is slow to load, so they are imported only by a fit that trains
    # layers.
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
    """Return the earlier model's stacks, converted to the coordinates of this fit.

    Each stack is recentred on this fit's feature means and has its weight in the mix divided out. It then
    predicts this fit's coded targets minus `constant`.
    """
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
    """Return the validation fields of a progress record, or no fields if there is no score."""
    if score is None:
        return {}
    return {
        "validation_loss": score.loss,
        "validation_error": score.error,
        "validation_score": 1 - (score.relative if score.error is None else score.error),
    }
