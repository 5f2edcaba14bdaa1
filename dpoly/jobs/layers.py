"""The part of a fit that follows GECO's: product layers are trained, recorded and saved as they go."""

import sys
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from dpoly.engine.share import one_blas_thread
from dpoly.geco.state import State
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import blind_networks
from dpoly.jobs.load import Loaded
from dpoly.jobs.log import Log
from dpoly.layers.mixing import Mixed
from dpoly.layers.plan import COMPILER_SECONDS, LOOP_SECONDS, Plan
from dpoly.layers.state import LayerState, Score
from dpoly.models.network import Network

RECORDED_SHARE = 0.02  # A round is recorded once the layers' work has advanced by this share.


@dataclass(frozen=True)
class Layered:
    """`network` is GECO's for the first validation split. `mixed` is None where no layers are kept."""

    state: LayerState | None = None
    network: Network | None = None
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
    has_seen: bool,
    log: Log,
    checkpoints: Checkpoints | None,
) -> Layered:
    """`state` is GECO's last, and `saved` the layers' from a checkpoint. The next two are as `holdout` takes them."""
    problem, run = data.problem, log.run
    startup = LOOP_SECONDS * ("dpoly.layers.compiled" not in sys.modules) + COMPILER_SECONDS * (
        "numba" not in sys.modules
    )
    has_time = monotonic() + startup < problem.deadline
    if not saved and not (has_time and state.step and (plan.anneals or state.stop_reason != "max_seconds")):
        return Layered(finished=False)
    if not (networks := blind_networks(data, state, True, iterations, has_seen)):
        return Layered(saved, finished=False)
    # This loads Numba, which a fit without layers need not wait for.
    from dpoly.layers import loop
    from dpoly.layers.work import Work

    plan = replace(plan, recipes=saved.recipes) if saved else plan
    saved = saved.reopened() if saved and saved.hurried and has_time else saved
    run.stage, run.activity = run.stages, "training product layers"
    since, recorded = (monotonic(), run.progress or 0.0), -1.0
    with one_blas_thread():
        work = Work(problem, plan, networks, data.prepared.coding.encoding.curves, data.deviation, saved)
        for reached in loop.run(work, data.settings.seed):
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
        return Layered(
            reached, networks[0], loop.result(work, reached), reached.done == 1 and not reached.hurried
        )


def _figures(score: Score | None) -> dict[str, Any]:
    if score is None:
        return {}
    return {
        "validation_loss": score.loss,
        "validation_error": score.error,
        "validation_score": 1 - (score.relative if score.error is None else score.error),
    }
