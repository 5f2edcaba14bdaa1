"""What `dpoly train --dry-run` prints: the plan of a fit and its projected memory."""

from typing import Any

from dpoly.engine.local import NAME
from dpoly.engine.memory import BASELINE, HEAP_OVERHEAD, thread_bytes, too_small
from dpoly.engine.protocol import Backend
from dpoly.engine.shelf import assign
from dpoly.errors import ClusterError
from dpoly.geco.plan import Stage, history_length
from dpoly.geco.planner import plan
from dpoly.geco.settings import Settings
from dpoly.jobs.prepare import prepare
from dpoly.jobs.prepared import Prepared
from dpoly.jobs.retraining import retraining
from dpoly.layers.plan import Plan as LayerPlan
from dpoly.models.model import Model
from dpoly.sources.source import Source


def dry_run(
    backend: Backend, source: Source, settings: Settings, validation: Source | None, warm: Model | None
) -> dict[str, Any]:
    """Return the plan and the projected memory of a fit, without training.

    It raises the errors that the fit would raise for bad settings or for workers with too little memory. For
    a warm start that continues from the earlier weights, it lists only the last stage, since the fit runs no
    other.
    """
    source, earlier = retraining(backend, source, settings, warm) if warm else (source, None)
    prepared = prepare(backend, source, settings, validation, earlier=earlier)
    shape = prepared.shape()
    planned = plan(shape, prepared.settings, prepared.residency)
    weights = (
        prepared.weight_bytes
        * (shape.n_outputs + settings.neurons * (3 if settings.degree == 3 else 1))
        * shape.width
    )
    return {
        "task": prepared.settings.task,
        "loss": prepared.settings.loss,
        "rows": shape.rows,
        "features": shape.width,
        "curves": prepared.coding.encoding.curves is not None,
        "dtype": prepared.coding.storage.name,
        "plan": [_stage(stage) for stage in planned.stages[-1 if earlier and earlier.resumes else 0 :]],
        "layers": _layers(layer_plan) if (layer_plan := prepared.layer_plan(shape)) else None,
        "certify": planned.certify,
        "memory": {
            "data_mb": _megabytes(sum(loader.nbytes * len(loader.items) for loader in prepared.loaders)),
            "driver_sample_mb": _megabytes(planned.driver_share * shape.copy_bytes),
            "driver_optimiser_mb": _megabytes(2 * weights * history_length(weights)),
            "workers": _workers(backend, prepared),
        },
    }


def _stage(stage: Stage) -> dict[str, Any]:
    sweep = stage.effort.sweep
    return {
        "phase": stage.phase,
        "rows": round(stage.rows),
        "folds": stage.folds,
        "degree": stage.degree,
        "penalty_factor": round(stage.penalty_factor, 3),
        "iterations": 1 if sweep else stage.effort.iterations,
        "tol": float(f"{stage.effort.tol:.2g}"),
        "focus": stage.effort.focus and not stage.effort.exact,
        "shares": sweep and sweep.shares,
        "rule": f"a sweep of {sweep}; {stage.rule}" if sweep else str(stage.rule),
    }


def _layers(planned: LayerPlan) -> dict[str, Any]:
    return {
        "layers": planned.layers,
        "kept": "if validation gains" if planned.optional else "always",
        "stacks": [{"width": each.width, "most_steps": planned.most_steps(each)} for each in planned.recipes],
        "batch_rows": planned.batch,
        "shares": planned.shares,
        "on_driver": planned.resident,
    }


def _workers(backend: Backend, prepared: Prepared) -> list[dict[str, Any]]:
    """Return each worker's projected memory use, and raise an error if every worker is too small.

    For a fit on GPUs the kept and streamed data are shown as 0. They depend on each GPU's free memory, which
    only its worker can read.
    """
    loaders, workers, workspace = prepared.loaders, backend.workers(), prepared.workspace()
    complaints = {name: too_small(loaders, workspace, worker) for name, worker in workers.items()}
    if all(complaints.values()):
        raise ClusterError(
            "Worker {} {}".format(*complaints.popitem()).replace(f"Worker {NAME}", "This process")
        )
    assignments, described = assign(loaders, workers, workspace)[1], []
    for name, worker in workers.items():
        own = assignments[name].residence() if name in assignments and not loaders[0].on_gpu else None
        threads = assignments[name].threads if name in assignments else 0
        held = HEAP_OVERHEAD * (own.kept_bytes + own.cache_bytes) if own else 0
        described.append(
            {
                "worker": name,
                "kept_mb": _megabytes(own.kept_bytes if own else 0),
                "streamed_mb": _megabytes(own.nbytes - own.kept_bytes if own else 0),
                "peak_mb": _megabytes(held + BASELINE + threads * thread_bytes(loaders, workspace)),
                "limit_mb": _megabytes(worker.memory) or None,
            }
        )
    return described


def _megabytes(size: float) -> int:
    """Convert bytes to megabytes, rounding up so that only a size of zero is shown as 0."""
    return -int(-size // 1e6)
