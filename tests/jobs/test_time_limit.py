"""The time limit `max_seconds`, and the use of checkpoints as models.

The clock is simulated, so that no test depends on the machine's speed.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, plain_store, quadratic, refused, source_of

from dpoly import GECORegressor, load
from dpoly.engine.local import LocalBackend, LocalEngine
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit

X, Y = quadratic(8000, 8, noise=0.3)


@pytest.fixture
def clock(monkeypatch, no_driver_copy):
    """Simulates a clock on which each pass over the rows takes a second, and nothing else takes any time.

    The time is the length of the returned list.
    """
    rounds, reduce = [], LocalEngine.reduce

    def counting(*args, **kwargs):
        rounds.append(1)
        return reduce(*args, **kwargs)

    monkeypatch.setattr(LocalEngine, "reduce", counting)
    for module in ("cli.train", "jobs.fit", "jobs.load", "geco.problem"):
        monkeypatch.setattr(f"dpoly.{module}.monotonic", rounds.__len__)
    return rounds


@pytest.mark.parametrize("options", [{"curves": False}, {"depth": 3}, {"solver": "greedy"}], ids=str)
def test_a_fit_ends_in_time_with_a_model_that_improves_with_more(clock, options):
    scores = []
    for seconds in (20, 55, 75):
        clock.clear()
        model = GECORegressor(6, max_seconds=seconds, **options).fit(X, Y)
        assert seconds <= len(clock) <= seconds + 2
        assert model.stop_reason_ == "max_seconds"
        scores.append(model.score(X, Y))
    assert 0.1 < scores[0] <= scores[1] <= scores[2]
    assert scores[2] > 0.9


@pytest.mark.parametrize("seconds", [45, 95, 145])
def test_holding_curves_against_a_plain_model_keeps_to_the_time(clock, seconds):
    model = GECORegressor(6, max_seconds=seconds).fit(X, Y)
    assert len(clock) <= seconds + 2
    assert model.score(X, Y) > (0.1 if seconds < 95 else 0.8)


def test_the_model_is_the_best_trial_and_not_the_last(clock):
    X, y = quadratic(7000, 40, noise=5)
    history = GECORegressor(curves=False).fit(X, y).history_
    search = [record for record in history if record["phase"] == "search"]
    best = min(search, key=lambda record: record["validation_loss"])
    cut = GECORegressor(curves=False, max_seconds=search[-1]["rounds"]).fit(X, y)
    assert search[-1]["validation_loss"] > best["validation_loss"]
    assert cut.history_[-1]["validation_loss"] == pytest.approx(best["validation_loss"], rel=0.005)
    assert cut.history_[-1]["validation_loss"] < search[-1]["validation_loss"]


def test_a_limit_that_is_not_reached_changes_nothing():
    limited, free = (GECORegressor(4, max_seconds=each).fit(X, Y) for each in (1000, None))
    assert limited.stop_reason_ == free.stop_reason_ != "max_seconds"
    np.testing.assert_array_equal(limited.predict(X), free.predict(X))


def test_with_no_time_for_a_step_the_model_is_the_mean(clock, tmp_path):
    with pytest.warns(UserWarning, match="the model is a constant"):
        GECORegressor(max_seconds=0.5).fit(X, Y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    np.testing.assert_allclose(model.predict(X), Y.mean())
    assert model.set_params(warm_start=True, max_seconds=None).fit(X, Y).score(X, Y) > 0.97


def test_a_fit_that_ran_out_of_time_goes_on_from_its_checkpoint(clock, tmp_path):
    store = plain_store(tmp_path / "s", X, Y)
    command = [
        "train",
        store,
        "-o",
        tmp_path / "m",
        "--overwrite",
        "--checkpoint",
        tmp_path / "c",
        "--no-curves",
    ]
    cut = dpoly(*command, "--max-seconds", 50, "--report", tmp_path / "r.html")
    finished = dpoly(*command)
    assert (cut["stop_reason"], finished["stop_reason"]) == ("max_seconds", "converged")
    assert finished["resumed_at_step"] == cut["steps"]
    assert load(tmp_path / "m").score(X, Y) > 0.98


def test_a_checkpoint_from_the_middle_of_a_search_is_a_model(tmp_path):
    def stop(record):
        if record.neurons:
            raise KeyboardInterrupt

    y = 100 + 7 * Y
    with pytest.raises(KeyboardInterrupt):
        fit(
            LocalBackend(),
            source_of(X, y),
            Settings(),
            checkpoints=Checkpoints(tmp_path / "c", Settings()),
            observers=[stop],
        )
    store, model = plain_store(tmp_path / "s", X, y), load(tmp_path / "c")
    assert 0.5 < model.score(X, y) < 0.98
    for location in (tmp_path / "c", tmp_path / "c/checkpoint.dpoly"):
        assert dpoly("evaluate", location, store)["r2"] == pytest.approx(model.score(X, y))
        assert dpoly("inspect", location)["neurons"] == model.n_neurons_ > 0
    dpoly("predict", tmp_path / "c", store, "-o", tmp_path / "p.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["prediction"], model.predict(X))


def test_a_checkpoint_of_format_1_says_how_to_get_its_model(tmp_path):
    released = Path(__file__).parents[1] / "released/1"
    shutil.copy(released / "checkpoint", tmp_path / "checkpoint.dpoly")
    assert "Resume the fit" in refused("evaluate", tmp_path, released / "table.csv")
