"""Targets that are counts, positive amounts or several labels per row. Fits and scores must match scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import dpoly, refused, two_classes
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, TweedieRegressor

from dpoly import DpolyError, GECOClassifier, GECORegressor, load

FAMILIES = [
    ({"loss": "poisson"}, 1),
    ({"loss": "gamma"}, 2),
    ({"loss": "tweedie", "tweedie_power": 1.3}, 1.3),
]


def policies(rows=2000):
    """Returns a table of insurance policies with claim counts, and each policy's true claims per year."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": rng.uniform(18, 80, rows), "power": rng.normal(size=rows), "years": rng.uniform(0.1, 1, rows)}
    )
    rate = np.exp(1 + (table["age"] < 30) + 0.3 * table["power"])
    return table.assign(claims=rng.poisson(rate * table["years"])), rate


@pytest.mark.parametrize(("options", "power"), FAMILIES)
def test_without_neurons_a_log_link_is_a_generalised_linear_model(options, power):
    table, _ = policies()
    X, y, weight = (
        table[["age", "power"]],
        1000 * (table["claims"] + (power == 2)) / table["years"],
        table["years"],
    )
    ours = GECORegressor(0, alpha=0, tol=0, **options).fit(X, y, weight)
    peer = TweedieRegressor(power=power, alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, weight)
    np.testing.assert_allclose(ours.predict(X), peer.predict(X), rtol=1e-6)
    certified = GECORegressor(2, alpha=0.01, certify=True, **options).fit(X[:300], y[:300], weight[:300])
    assert 0 <= certified.gap_ < 1e-6


def test_an_exposure_makes_counts_into_weighted_rates(tmp_path):
    table, rate = policies()
    table.to_csv(file := tmp_path / "t.csv", index=False)
    result = dpoly(
        "train",
        file,
        "--target",
        "claims",
        "--exposure",
        "years",
        "--curves",
        "-o",
        tmp_path / "m",
        "--report",
        tmp_path / "r",
    )
    X, y = table[["age", "power"]], table["claims"] / table["years"]
    predicted = load(tmp_path / "m").predict(X)
    assert result["loss"] == "poisson" and metrics.r2_score(rate, predicted) > 0.9
    np.testing.assert_allclose(
        GECORegressor(loss="poisson", curves=True).fit(X, y, table["years"]).predict(X), predicted, rtol=1e-6
    )
    expected = metrics.mean_poisson_deviance(y, predicted, sample_weight=table["years"])
    assert dpoly("evaluate", tmp_path / "m", file)["deviance"] == pytest.approx(expected)
    table.drop(columns="years").to_csv(file, index=False)
    assert "--exposure" in refused("evaluate", tmp_path / "m", file)
    assert dpoly("predict", tmp_path / "m", file, "-o", tmp_path / "p.csv")["rows"] == len(table)


@pytest.mark.parametrize(
    ("column", "value", "options", "message"),
    [
        ("years", 0, ["--exposure", "years"], "line 9, column 'years': the exposure is 0"),
        ("years", np.nan, ["--exposure", "years"], "line 9, column 'years': the exposure is missing"),
        ("claims", -1, ["--exposure", "years"], "line 9, column 'claims': the target is -1"),
        ("claims", -1, ["--loss", "tweedie"], "y is -1 at row 7, column 0 ('claims')"),
        ("claims", 0, ["--loss", "gamma"], "y is 0 at row 7, column 0 ('claims')"),
        ("claims", 1, ["--tweedie-power", 1.2], "Set loss to 'tweedie'"),
    ],
)
def test_a_wrong_count_or_exposure_is_named(tmp_path, column, value, options, message):
    table = policies(50)[0]
    table["claims"] += 1
    table.loc[7, column] = value
    table.to_csv(tmp_path / "t.csv", index=False)
    assert message in refused(
        "train", tmp_path / "t.csv", "--target", "claims", "-o", tmp_path / "m", *options
    )


def labelled(rows=1200):
    """Returns features, and three binary labels for each row."""
    X, first = two_classes(rows)
    return X, np.column_stack([first, X[:, 0] * X[:, 1] > 0.3, X[:, 2] > 1]).astype(int)


def test_without_neurons_several_labels_are_separate_logistic_regressions():
    X, Y = labelled()
    Y[::7, 2] ^= 1
    ours = GECOClassifier(0, alpha=0, tol=0).fit(X, scipy.sparse.csr_array(Y))
    expected = [LogisticRegression(C=1e12, tol=1e-10).fit(X, y).predict_proba(X)[:, 1] for y in Y.T]
    np.testing.assert_allclose(ours.predict_proba(X), np.transpose(expected), atol=1e-5)
    with pytest.raises(DpolyError, match="y is 2 at row 0, column 1.*0 or 1"):
        GECOClassifier().fit(X[:3], [[0, 2], [1, 0], [1, 1]])


def test_several_labels_from_a_file_have_scikit_learns_scores(tmp_path):
    X, Y = labelled()
    table = pd.DataFrame(X).add_prefix("x").assign(a=Y[:, 0], b=Y[:, 1] > 0, c=Y[:, 2])
    table.to_csv(file := tmp_path / "t.csv", index=False)
    targets = [word for name in "abc" for word in ("--target", name)]
    dpoly(
        "train",
        file,
        *targets,
        "--task",
        "multilabel",
        "-o",
        tmp_path / "m",
        "--alpha",
        0.003,
        "--report",
        tmp_path / "r",
    )
    dpoly("predict", tmp_path / "m", file, "-o", tmp_path / "p.csv", "--probabilities", "--threshold", 0.3)
    found, chances = pd.read_csv(tmp_path / "p.csv"), load(tmp_path / "m").predict_proba(table)
    assert list(found) == [f"{kind}_{name}" for kind in ("prediction", "probability") for name in "abc"]
    np.testing.assert_allclose(found, np.hstack([chances > 0.3, chances]), atol=1e-9)
    scores = dpoly("evaluate", tmp_path / "m", file, "--threshold", 0.3)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(Y, chances > 0.3))
    assert scores["recall"] == pytest.approx(metrics.recall_score(Y, chances > 0.3, average="macro"))
    assert scores["average_precision"] == pytest.approx(metrics.average_precision_score(Y, chances))
    assert scores["average_precision"] > 0.95


@pytest.mark.parametrize("classes", [2, 3])
def test_precision_recall_and_thresholds_match_scikit_learn(tmp_path, classes):
    X, Y = labelled(600)
    y, weight = Y[:, 0] + (classes == 3) * Y[:, 2], np.random.default_rng(0).random(600)
    pd.DataFrame(X).add_prefix("x").assign(y=y, w=weight).to_csv(file := tmp_path / "t.csv", index=False)
    dpoly(
        "train", file, "--target", "y", "--weight", "w", "-o", tmp_path / "m", "--neurons", 1, "--alpha", 0.01
    )
    chances = load(tmp_path / "m").model_.probabilities(X)
    if classes == 2:
        scores = dpoly("evaluate", tmp_path / "m", file, "--threshold", 0.8)
        predicted, ranked, average = chances[:, 1] > 0.8, chances[:, 1], "binary"
    else:
        assert "two classes" in refused("evaluate", tmp_path / "m", file, "--threshold", 0.8)
        scores, predicted, ranked, average = (
            dpoly("evaluate", tmp_path / "m", file),
            chances.argmax(axis=1),
            chances,
            "macro",
        )
    expected = metrics.precision_recall_fscore_support(
        y, predicted, average=average, sample_weight=weight, zero_division=0
    )
    assert [scores["precision"], scores["recall"]] == pytest.approx(expected[:2])
    assert scores["average_precision"] == pytest.approx(
        metrics.average_precision_score(y, ranked, sample_weight=weight)
    )
