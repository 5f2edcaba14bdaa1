"""The stages that the planner chooses for a fit, given only the shape of the data."""

import ast
import inspect
from itertools import pairwise

import pytest
from helpers import dpoly, invoke, plain_store, refused, two_classes

from dpoly.geco import plan as module
from dpoly.geco.plan import Residency, Shape
from dpoly.geco.planner import plan
from dpoly.geco.settings import Settings

KINDS = {
    "table": {"width": 10, "cells_per_row": 10, "n_outputs": 1},
    "images": {"width": 1440, "cells_per_row": 1440, "n_outputs": 1, "flat_loss": True},
    "many classes": {"width": 784, "cells_per_row": 784, "n_outputs": 100, "flat_loss": True},
    "clicks": {
        "width": 10**6,
        "cells_per_row": 39,
        "n_outputs": 1,
        "informative_share": 0.06,
        "flat_loss": True,
    },
}
SETTINGS = [
    {},
    {"depth": 3},
    {"alpha": 0.1},
    {"solver": "greedy"},
    {"early_stopping": True},
    {"n_neurons": 0},
]


def planned(rows, kind, threads=0, **settings):
    """Returns the `Shape` of `rows` rows of the named kind of data, and the plan for that shape."""
    shape = Shape(rows, itemsize=4, folds=5, counts=kind == "clicks" and threads > 0, **KINDS[kind])
    return shape, plan(shape, Settings(**settings), Residency(threads=threads))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_plans_are_sane_from_a_hundred_rows_to_a_billion(kind, settings):
    tolerances = []
    for rows in (10**power for power in range(2, 10)):
        shape, found = planned(rows, kind, **settings)
        stages, last = found.stages, found.stages[-1]
        search = [stage for stage in stages if stage.phase == "search"]
        assert len(stages) <= 16
        assert bool(search) == ("alpha" not in settings)
        assert (last.share, last.penalty_factor, last.degree) == (1, 1, settings.get("depth", 2))
        assert last.rows == (0.8 * rows if "early_stopping" in settings else rows)
        assert all(a.rows <= b.rows for a, b in pairwise(stages))
        assert all(stage.rows >= min(0.8 * rows, 6000) for stage in stages)
        assert all(
            stage.rows * shape.cells_per_row <= 1.5e8 or stage.rows == stages[0].rows for stage in search
        )
        assert [stage.penalty_factor**2 * stage.rows for stage in stages] == pytest.approx(
            [last.rows] * len(stages)
        )
        assert found.driver_share * shape.copy_bytes <= 64e6
        assert 1e-8 < last.effort.tol <= 4e-3
        tolerances.append(last.effort.tol)
    assert tolerances == sorted(tolerances, reverse=True)
    assert tolerances[-1] < tolerances[0]


def test_samples_grow_steadily_and_cost_less_than_all_rows():
    stages = planned(10**9, "images")[1].stages
    sizes = sorted({stage.rows for stage in stages if stage.phase == "fit"})
    assert all(2 < b / a < 8 for a, b in pairwise(sizes))
    assert sum(sizes[:-1]) < sizes[-1] / 2


@pytest.mark.parametrize("kind", KINDS)
def test_many_rows_get_stochastic_descent_and_exact_passes_where_those_are_asked_for(kind):
    passes = []
    for rows in 10**7, 10**8, 10**9:
        found = planned(rows, kind, threads=8, certify=False)[1]
        sweeps = [stage.effort.sweep for stage in found.stages if stage.rows > 500_000]
        assert found.stages[-1].effort.sweep and all(sweep.shares == 8 for sweep in sweeps)
        passes.append(sum(sweep.rounds / sweep.windows for sweep in sweeps))
    assert passes == sorted(passes, reverse=True) and passes[0] <= 3
    assert passes[-1] < 0.1 or kind == "clicks"
    for exact in {"tol": 1e-6}, {"early_stopping": True}, {"solver": "greedy"}:
        assert planned(10**8, kind, threads=8, **exact)[1].stages[-1].effort.sweep is None
    assert planned(10**8, kind, threads=1000)[1].stages[-1].effort.sweep.shares == 16
    assert planned(10**8, kind, threads=1, shares=5)[1].stages[-1].effort.sweep.shares == 5


def test_small_tables_and_rare_classes_are_validated_on_every_fold():
    assert [planned(rows, "table")[1].stages[0].folds for rows in (9, 30, 1000, 10**5)] == [0, 5, 5, 1]
    rare = Shape(10**5, 10, 10, 1, 4, folds=5, informative_share=2e-4)
    assert plan(rare, Settings(), Residency()).stages[0].folds == 5


def test_each_constant_that_steers_a_fit_has_its_reason():
    source = inspect.getsource(module)
    constants = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    assert constants
    assert all(source.splitlines()[node.lineno - 2].startswith("# ") for node in constants)


def test_a_dry_run_prints_the_plan_and_the_memory_and_writes_nothing(tmp_path):
    store = plain_store(tmp_path / "s", *two_classes(20_000, 50))
    result = dpoly("train", store, "--dry-run", "--depth", 3)
    assert (result["rows"], result["task"], result["dtype"]) == (20_000, "classify", "float64")
    assert [stage["degree"] for stage in result["plan"]] == sorted(
        stage["degree"] for stage in result["plan"]
    )
    assert result["plan"][-1]["rows"] == 20_000
    assert 8 <= result["memory"]["data_mb"] == result["memory"]["workers"][0]["kept_mb"] <= 12
    assert (
        "divide cube_alpha by 2"
        in invoke("train", store, "--dry-run", "--depth", 3, "-o", tmp_path / "m").stdout
    )
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    assert "Missing option '-o'" in refused("train", store)
