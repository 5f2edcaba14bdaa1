"""Drift detection, which names the columns whose distribution has changed since training."""

import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, invoke

from dpoly import DpolyError, GECORegressor, load


def table(rows, seed):
    """A table with numbers, categories, tags and dates. Each `seed` gives the same distribution, in a later period."""
    rng = np.random.default_rng(seed)
    shuffled_tags = rng.permuted(np.tile(list("abcdef"), (rows, 1)), axis=1).tolist()
    return pd.DataFrame(
        {
            "weight": rng.lognormal(size=rows),
            "refund": np.where(rng.random(rows) < 0.93, 0, rng.uniform(1, 50, rows)),
            "step": rng.choice([0.1, 0.2, 0.7], rows),
            "shop": rng.choice(["oslo", "rome", "bern"], rows),
            "user": [f"u{i}" for i in rng.zipf(1.3, rows)],
            "genres": [each[:n] for each, n in zip(shuffled_tags, rng.integers(0, 3, rows), strict=True)],
            "when": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(400 * seed + rng.integers(0, 400, rows), "D"),
            "y": rng.normal(size=rows),
        }
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    table(3000, 0).to_parquet(folder / "t.parquet")
    dpoly("train", folder / "t.parquet", "--target", "y", "-o", folder / "m", "--neurons", 0, "--curves")
    return folder / "m"


@pytest.mark.parametrize("rows", [1, 8, 60, 1000, 20_000])
def test_later_rows_of_the_same_kind_name_nothing(model, rows):
    for seed in range(1, 6):
        new = table(rows, seed)
        assert not load(model).drift(new.astype({"step": np.float32}))["moved"].any()


@pytest.mark.parametrize(
    "column, change, counted",
    [
        ("weight", lambda rows: 2.2 * rows["weight"], None),
        ("refund", lambda rows: 100 * rows["refund"], "out_of_range"),
        ("shop", lambda rows: rows["shop"].mask(rows.index % 5 == 0, "lima"), "unseen"),
        ("weight", lambda rows: np.nan, "gaps"),
        ("shop", lambda rows: None, "gaps"),
        ("when", lambda rows: pd.NaT, "gaps"),
        ("genres", lambda rows: [["z"]] * len(rows), "unseen"),
    ],
)
def test_a_change_is_named_with_its_counts(model, tmp_path, column, change, counted):
    (new := table(1000, 1).assign(**{column: change})).to_parquet(file := tmp_path / "new.parquet")
    (found,) = dpoly("evaluate", model, file)["drift"]
    assert found["column"] == column and found["psi"] > 0.1
    expected = {
        "out_of_range": np.sum(new["refund"] > 50),
        "unseen": 200 if column == "shop" else 1000,
        "gaps": 1000,
    }
    assert counted is None or found[counted] == expected[counted]
    assert dpoly("predict", model, file, "-o", tmp_path / "p.csv")["drift"] == [found]
    assert f"\n  {column} " in invoke("evaluate", model, file).stdout.partition("drift")[2]
    assert load(model).drift(new).loc[column, "psi"] == pytest.approx(found["psi"])


def test_the_index_is_the_usual_one_and_adds_up_over_workers(model, tmp_path, client):
    old, new = table(3000, 0), table(40_000, 1)
    new = new.assign(shop=new["shop"].mask(new.index < 20_000, "oslo"))
    new.to_parquet(file := tmp_path / "new.parquet")
    before, after = (each["shop"].value_counts(normalize=True) for each in (old, new))
    (found,) = dpoly("evaluate", model, file, "--scheduler", client.scheduler.address)["drift"]
    assert found["psi"] == pytest.approx(np.sum((after - before) * np.log(after / before)))


def test_a_model_of_embeddings_says_that_it_has_no_profile():
    X = np.random.default_rng(0).normal(size=(200, 300))
    with pytest.raises(DpolyError, match="no profile"):
        GECORegressor(0).fit(X, X[:, 0]).drift(X)
