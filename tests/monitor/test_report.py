"""The HTML report in a browser. Its figures must match scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from browser import NAME, figure, fits_the_width, report_data
from helpers import dpoly, plain_store, quadratic, raw_table
from playwright.sync_api import expect
from sklearn import metrics

from dpoly import load
from dpoly.scores.ranking import Ranking


def opened(page, folder, data, *options):
    """Trains with --report and opens the report, which must request no other file.

    Returns the command's JSON and the report's section on validation.
    """
    result = dpoly("train", data, "-o", folder / "m", "--overwrite", "--report", folder / "r.html", *options)
    page.requested.clear()
    page.goto((folder / "r.html").as_uri())
    assert page.requested == [(folder / "r.html").as_uri()]
    return result, page.locator("section[data-key=validation]")


def column(section, name):
    """The numbers in the column `name` of the section's first table."""
    return np.array(
        section.locator("table").first.locator(f"td[data-label='{name}']").all_inner_texts(), float
    )


def test_counts_are_rows_and_weighted_scores_say_so(tmp_path, page):
    X, y = quadratic(1200, noise=1)
    labels, weight = np.where(y > 3, NAME, "ok"), np.random.default_rng(0).random(1200) / 600
    train, held = (
        plain_store(tmp_path / n, X[rows], labels[rows], weight=weight[rows])
        for n, rows in (("a", slice(600)), ("b", slice(600, None)))
    )
    options = "--validation", held, "--class-weight", "balanced", "--neurons", 3, "--name", NAME
    result, section = opened(page, tmp_path, train, *options)
    expect(page.locator("h2").first).to_have_text(NAME)
    model, true, weights = load(tmp_path / "m"), labels[600:], {"sample_weight": weight[600:]}
    predicted, rare = model.predict(X[600:]), model.predict_proba(X[600:])[:, 0]
    counts = np.array(section.locator(".confusion td").all_inner_texts(), int).reshape(2, 2)
    np.testing.assert_array_equal(counts, metrics.confusion_matrix(true, predicted))
    np.testing.assert_array_equal(column(section, "rows"), counts.sum(axis=1))
    expected = metrics.precision_recall_fscore_support(true, predicted, **weights)
    for name, values in zip(("precision", "recall", "F1"), expected, strict=False):
        np.testing.assert_allclose(column(section, f"{name}, weighted"), values, atol=6e-4)
    expected = metrics.average_precision_score(true == NAME, rare, **weights)
    assert column(section, "average precision, weighted")[0] == pytest.approx(expected, abs=6e-4)
    assert result["validation"]["score"] == pytest.approx(
        dpoly("evaluate", tmp_path / "m", held)["accuracy"], abs=1e-6
    )
    expect(section.locator("figure").first.locator(".legend")).to_have_text(NAME)

    bins = pd.DataFrame(report_data(page)["breakdown"]["calibration"])
    ends = np.split(np.argsort(rare), bins["rows"].cumsum()[:-1])
    for key, values in (("predicted", rare), ("observed", true == NAME)):
        np.testing.assert_allclose(
            bins[key], [np.average(values[i], weights=weight[600:][i]) for i in ends], atol=1e-6
        )


def test_many_classes_stay_legible(tmp_path, page):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 40, 1500)
    X, labels = (
        rng.standard_normal((40, 5))[codes] + 0.5 * rng.standard_normal((1500, 5)),
        np.char.add("a long name of class ", codes.astype(str)),
    )
    _, section = opened(page, tmp_path, plain_store(tmp_path / "s", X, labels), "--neurons", 0)
    assert len(column(section, "recall")) == 40 and column(section, "rows").sum() == 300
    expect(section.locator(".confusion h3")).to_contain_text("30 of 40 classes")
    legend = section.locator("figure").first.locator(".legend span")
    expect(legend).to_have_count(6)
    section.locator("input:not(:checked)").first.click()
    expect(legend).to_have_count(7)
    section.get_by_role("button", name="recall").click()
    assert (np.diff(column(section, "recall")) >= 0).all()
    assert fits_the_width(page, 360) and fits_the_width(page, 1920)


def test_binned_scores_keep_the_precision_of_a_rare_class():
    rng = np.random.default_rng(0)
    positive = np.arange(40_000) % 1000 == 0
    scores = rng.standard_normal(40_000) + 4 * positive
    parts = [
        Ranking.of(scores[rows], np.stack([~positive[rows], positive[rows]]), 262)
        for rows in np.split(np.arange(40_000), 10)
    ]
    ranking = sum(parts[1:], parts[0])
    assert ranking.average_precision() == pytest.approx(
        metrics.average_precision_score(positive, scores), abs=0.02
    )
    assert ranking.area() == pytest.approx(metrics.roc_auc_score(positive, scores), abs=1e-3)


def test_every_target_is_named_and_has_distinct_ticks(tmp_path, page):
    X, y = quadratic(500)
    pd.DataFrame(X).add_prefix("x").assign(pressure=1013 + y / 10, rate=y * 1e-7).to_parquet(
        file := tmp_path / "t.parquet"
    )
    options = "--target", "pressure", "--target", "rate", "--alpha", 0.001, "--neurons", 4
    result, section = opened(page, tmp_path, file, *options)
    plain = dpoly("train", file, "-o", tmp_path / "m", "--overwrite", "--no-score", *options)
    assert plain["objective"] == result["objective"] and plain["validation"] is None
    expect(figure(section, "rows")).to_have_text("100")
    assert (
        column(section, "R²").mean() == pytest.approx(result["validation"]["score"], abs=1e-4)
        and column(section, "R²").min() > 0.98
    )
    expect(section.locator("h3")).to_contain_text(
        ["pressure: actual", "pressure: residuals", "rate: actual", "rate: residuals"]
    )
    expect(axes := section.locator("[aria-label$='axis tick label']")).to_have_count(8)
    for ticks in (each.locator("text").all_text_contents() for each in axes.all()):
        assert len(set(ticks)) == len(ticks) > 1


def test_a_report_draws_the_curves_and_pairs_under_the_users_names(tmp_path, page):
    table, y = raw_table(600)
    table = table.assign(site=table["site"].replace("east", NAME)).rename(columns={"load": NAME})
    table.assign(amount=y).to_parquet(file := tmp_path / "t.parquet")
    options = "--curves", "--alpha", 0.01, "--neurons", 4, "--report", tmp_path / "r.html"
    dpoly("train", file, "--target", "amount", "-o", tmp_path / "m", *options)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator(".curve")).to_have_count(10)
    expect(page.locator(".curve h3").first).to_contain_text(NAME)
    expect(page.locator(".curve").first.locator("[aria-label='x-axis tick label'] text").last).to_have_text(
        "(missing)"
    )
    expect(page.locator(".pair h3").first).to_contain_text(f"{NAME} × site")
    expect(page.locator(".pair").first.locator("rect")).to_have_count(41 * 4)


def test_a_warm_start_is_not_scored_on_rows_that_it_has_seen(tmp_path):
    rng = np.random.default_rng(0)
    noise = plain_store(tmp_path / "s", rng.standard_normal((400, 25)), rng.integers(0, 2, 400))
    dpoly("train", noise, "-o", tmp_path / "a", "--alpha", 0.001, "--no-score")
    warm = (
        "train",
        noise,
        "-o",
        tmp_path / "b",
        "--overwrite",
        "--warm-start",
        tmp_path / "a",
        "--early-stopping",
    )
    assert dpoly(*warm)["validation"]["score"] < 0.65
    assert dpoly(*warm, "--no-score")["validation"] is None
