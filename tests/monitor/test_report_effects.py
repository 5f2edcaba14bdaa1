"""The report's charts of effects, row counts and actual against expected values, in a browser.

Each is checked against a direct calculation from the rows.
"""

import string

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from browser import NAME, figure, fits_the_width, report_data
from helpers import dpoly, plain_store
from playwright.sync_api import expect
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import dump_svmlight_file

from dpoly import load

QUICK = "--alpha", 0.003, "--neurons", 2, "--tol", 0.01
TARIFF = "--target", "claims", "--exposure", "years", "--bands", "age=25,40", "--increasing", "power"
ZONES = ["city", "coast", NAME, "island"]


def policies(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, rows),
            "power": rng.lognormal(4, 0.8, rows).astype(np.float32),
            "zone": rng.choice(ZONES, rows, p=[0.5, 0.3, 0.195, 0.005]),
            "years": rng.uniform(0.1, 1, rows),
        }
    )
    rate = 0.1 * np.where(table["age"] < 25, 2.5, 1) * table["power"] ** 0.3 * (1 + (table["zone"] == "city"))
    return table.assign(claims=rng.poisson(rate * table["years"] * rng.gamma(2, 0.5, rows)))


def trained(folder, table, *options):
    """Trains on a frame or a file with --report. Returns the command's JSON and the report's URL."""
    if isinstance(data := table, pd.DataFrame):
        table.to_parquet(data := folder / "t.parquet")
    result = dpoly("train", data, "-o", folder / "m", "--overwrite", "--report", folder / "r.html", *options)
    return result, (folder / "r.html").as_uri()


@pytest.fixture(scope="module")
def tariff(tmp_path_factory):
    """An additive Poisson fit of claims. Returns the report's URL, the model, the training rows and the
    validation rows.

    Both frames get a column `expected`, which holds the predicted number of claims.
    """
    folder, tables = tmp_path_factory.mktemp("tariff"), [policies(3000, 0), policies(1500, 1)]
    tables[1].to_parquet(held := folder / "held.parquet")
    _, address = trained(folder, tables[0], *TARIFF, "--no-pairs", "--alpha", 0.001, "--validation", held)
    model = load(folder / "m")
    return address, model, *(each.assign(expected=model.predict(each) * each["years"]) for each in tables)


def section(page, key):
    return page.locator(f"section[data-key={key}]")


def chart(page, kind, name):
    return page.locator(f"figure.{kind}", has=page.get_by_role("img", name=name, exact=True))


def texts(scope, selector):
    """Waits for a chart in `scope` to be drawn, and returns the texts of the elements that match `selector`."""
    expect(scope.locator("dpoly-chart svg").first).to_be_visible()
    return scope.locator(selector).all_text_contents()


def curves_of(page):
    return {curve["name"]: curve for curve in report_data(page)["effects"]["curves"]}


def sums_by_band(table, curve):
    """The row count and the sum of each numeric column, for each category or interval of a report's curve."""
    values = table[curve["name"]]
    if "labels" in curve:
        bands = pd.Categorical(values, curve["labels"])
    else:
        bands = pd.cut(values, [-np.inf, *curve["edges"][1:-1], np.inf], right=False)
    return table.assign(rows=1).groupby(bands, observed=False).sum(numeric_only=True)


def test_the_base_rate_and_the_factors_give_the_models_rate(tariff, page):
    address, model, *_ = tariff
    page.goto(address)
    curves, base = curves_of(page), float(figure(page, "base rate").inner_text())
    assert "factor on claims per unit of years" in texts(age := chart(page, "curve", "age"), "text")
    assert "1" in texts(age, "[aria-label='y-axis tick label'] text")

    zone, factors = chart(page, "curve", "zone"), []
    for dot in zone.locator("[aria-label=dot] > *").all():
        dot.hover(force=True)
        expect(tip := zone.locator("[aria-label=tip]")).to_contain_text(
            curves["zone"]["labels"][len(factors)][:6]
        )
        factors.append(
            float(tip.locator("tspan > tspan, text > tspan", has_text="×").first.text_content().split()[-1])
        )
    power, effect = curves["power"]["values"][5], curves["power"]["effects"][0][5]
    rows = pd.DataFrame({"age": 30, "power": power, "zone": curves["zone"]["labels"]})
    others = np.exp(effect + curves["age"]["effects"][0][1])
    np.testing.assert_allclose(base * others * np.array(factors), model.predict(rows), rtol=0.01)

    path = age.locator(".effect path").get_attribute("d")
    moves = np.diff([list(map(float, point.split(","))) for point in path[1:].split("L")], axis=0)
    assert (moves == 0).any(axis=1).all() and np.count_nonzero(moves[:, 1]) == 2
    expect(section(page, "model").locator("li")).to_contain_text(
        ["years is the exposure", "never falls as power rises", "steps at 25, 40", "No columns act together"]
    )


def test_rows_exposure_and_standard_errors_are_those_of_each_band(tariff, page):
    address, _, train, held = tariff
    page.goto(address)
    dispersion = ((held["claims"] - held["expected"]) ** 2).sum() / held["expected"].sum()
    assert dispersion > 1.1
    for name, curve in curves_of(page).items():
        sums = sums_by_band(train, curve)
        assert curve["rows"] == sums["rows"].tolist() and len(sums) <= 20
        np.testing.assert_allclose(curve["weight"], sums["years"], rtol=1e-5)
        np.testing.assert_allclose(curve["errors"][0], np.sqrt(dispersion / sums["expected"]), rtol=0.02)
        thin = (sums["rows"] < 30) | (sums["years"] < sums["years"].mean() / 10)
        expect(chart(page, "curve", name).locator("svg").first.locator(".thin rect")).to_have_count(sum(thin))
        expect(chart(page, "curve", name).locator(".uncertainty > *")).to_have_count(len(sums))

    sums, zone = sums_by_band(train, curves_of(page)["zone"]), chart(page, "curve", "zone")
    assert sums["rows"].min() < 30
    assert texts(zone, ".size-rows text") == ["rows", *map(str, sums["rows"])]
    heading, *years = texts(zone, ".size-weight text")
    assert heading == "exposure" and list(map(float, years)) == pytest.approx(list(sums["years"]), rel=0.005)
    assert texts(chart(page, "curve", "age"), "[aria-label='y-axis label']")[1:] == ["rows", "exposure"]
    expect(section(page, "curves")).to_contain_text("counted on all 3000 training rows")


def test_actual_and_expected_lift_and_gini_are_those_of_the_validation_rows(tariff, page):
    address, _, _, held = tariff
    page.goto(address)
    for curve in curves_of(page).values():
        sums = sums_by_band(held, curve)
        for key, total in (("actual", "claims"), ("expected", "expected")):
            np.testing.assert_allclose(
                np.array(curve["checked"][key][0], float), sums[total] / sums["years"], 1e-3
            )
    expect(chart(page, "compared", "age").locator(".actual > *")).to_have_count(3)

    ordered = held.groupby((held["expected"] / held["years"]).round(9))[["years", "claims", "expected"]].sum()
    x, y = (np.append(0, ordered[name].cumsum()) / ordered[name].sum() for name in ("years", "claims"))
    assert float(figure(page, "Gini coefficient").inner_text()) == pytest.approx(
        1 - 2 * metrics.auc(x, y), abs=6e-4
    )
    tenths, (lift,) = (
        ordered.groupby((5 * (x[1:] + x[:-1])).astype(int)).sum(),
        report_data(page)["comparison"]["lifts"],
    )
    np.testing.assert_allclose(lift["actual"][0], tenths["claims"] / tenths["years"], 1e-3)
    expect(page.locator(".lift .actual > *")).to_have_count(10)
    for key in ("validation", "lift", "bands"):
        expect(section(page, key)).to_contain_text("Computed on all 1500 validation rows")

    expect(validation := section(page, "validation")).to_contain_text(
        "a sample of 1000 of the 1500 validation rows"
    )
    assert sorted(texts(validation.locator("figure").first, "[aria-label$='axis label']")) == [
        "actual claims per unit of years",
        "predicted claims per unit of years",
    ]
    assert fits_the_width(page, 360)


def test_counts_from_a_sample_say_so_and_a_constrained_model_keeps_its_exact_ones(
    tmp_path, page, monkeypatch
):
    monkeypatch.setattr("dpoly.prepass.columns.DRIVER_BYTES", 32_000)
    monkeypatch.setattr("dpoly.jobs.report.DRAWN_CELLS", 3000)
    table = policies(3000, 0)
    page.goto(trained(tmp_path, table, *TARIFF, "--no-pairs", "--alpha", 0.001, "--no-score")[1])
    curves, rows = curves_of(page), report_data(page)["effects"]["rows"]
    assert 800 < rows < 1200 and sum(curves["power"]["rows"]) == pytest.approx(3000, abs=10)
    for name in ("age", "zone"):
        assert curves[name]["rows"] == sums_by_band(table, curves[name])["rows"].tolist()
    expect(section(page, "curves")).to_contain_text(
        f"estimated from a sample of {rows} of the 3000 training rows, except"
    )
    expect(section(page, "lift")).to_contain_text("training rows. The model was trained on them")


def test_odds_ratios_an_offset_and_a_pair_on_the_rows_that_the_fit_scored(tmp_path, page, monkeypatch):
    for module in ("holdout", "report"):
        monkeypatch.setattr(f"dpoly.jobs.{module}.SCORED_ROWS", 200)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((500, 3)), columns=["a", "b", "prior"])
    # Each row appears three times, so the fit assigns validation folds by hashing the features, not by
    # position.
    table = pd.concat([table] * 3, ignore_index=True)
    table["lapsed"] = np.where(rng.random(1500) < expit(table.eval("a + a * b + prior - 1")), "yes", "no")
    result, address = trained(
        tmp_path, table, "--target", "lapsed", "--offset", "prior", "--pair", "a", "b", *QUICK
    )
    page.goto(address)
    assert "odds ratio of lapsed = yes" in texts(chart(page, "curve", "a"), "text")
    baseline = load(tmp_path / "m").explain(table[:1]).to_numpy()[0, -1]
    assert figure(page, "base probability").inner_text() == f"{100 * expit(baseline):.3g}%"
    expect(section(page, "model").locator("li")).to_contain_text(
        ["prior is an offset", "act together: a × b"]
    )
    expect(page.locator(".pair .legend")).to_contain_text("×")
    assert report_data(page)["comparison"]["rows"] == result["validation"]["rows"] < 250
    expect(section(page, "validation")).to_contain_text(f"a sample of {result['validation']['rows']} of the")
    gini = float(figure(page, "normalised Gini").inner_text())
    assert gini == pytest.approx(2 * result["validation"]["auc"] - 1, abs=6e-4)


def test_the_gain_of_product_layers_is_on_the_rows_of_the_validation_score(tmp_path, page):
    X = np.random.default_rng(0).uniform(-1, 1, (600, 3))
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=X.prod(axis=1) + X[:, 0] / 5)
    options = "--target", "y", "--no-curves", *QUICK
    plain, _ = trained(tmp_path, table, *options, "--layers", 0)
    result, address = trained(tmp_path, table, *options, "--layers", 2)
    page.goto(address)
    _, alone, whole, difference = section(page, "layers").locator("tr[data-key=r2] td").all_inner_texts()
    assert float(whole) == pytest.approx(result["validation"]["r2"], abs=1e-3)
    assert float(alone) == pytest.approx(plain["validation"]["r2"], abs=0.02)
    assert difference.startswith("better by 0.")
    expect(section(page, "layers")).to_contain_text("all 120 validation rows")
    assert "change in y" in texts(chart(page, "curve", "a"), "text")
    curve = curves_of(page)["a"]
    np.testing.assert_allclose(
        curve["errors"][0], result["validation"]["rmse"] / np.sqrt(curve["rows"]), rtol=0.01
    )


def test_the_reader_chooses_among_26_classes_and_each_keeps_its_style(tmp_path, page):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 26, 1300)
    table = pd.DataFrame(
        rng.standard_normal((26, 2))[codes] + rng.normal(0, 0.4, (1300, 2)), columns=["u", "v"]
    )
    table["letter"] = np.array(list(string.ascii_uppercase))[codes]
    page.goto(trained(tmp_path, table, "--target", "letter", "--neurons", 0, "--alpha", 0.01)[1])
    picker = section(page, "curves").locator(".picker")
    expect(picker.locator("legend")).to_have_text("Classes to draw in all charts: 6 of 26")
    page.goto(page.url + "#" + "&".join(f"draw+{name}={int(name == 'B')}" for name in string.ascii_uppercase))
    picker.get_by_label("Draw L").check()
    page.reload()

    def styles(paths):
        expect(paths).to_have_count(2)
        names = "['stroke', 'strokeDasharray']"
        return paths.evaluate_all(
            f"paths => paths.map(path => {names}.map(name => getComputedStyle(path)[name]))"
        )

    wanted = styles(picker.locator("label:has(:checked) path:first-child"))
    assert wanted[0][0] != wanted[1][0] and wanted[1][1] != "none"
    for paths in (
        chart(page, "curve", "u").locator(".effect path"),
        chart(page, "curve", "v").locator(".effect path"),
        chart(page, "compared", "u").locator(".expected path"),
        page.locator(".lift .expected path"),
        section(page, "validation").locator("figure").first.locator("[aria-label=line] path"),
    ):
        assert styles(paths) == wanted
    picker.get_by_label("Draw B").uncheck()
    expect(line := chart(page, "curve", "u").locator(".effect path")).to_have_count(1)
    expect(line).to_have_css("stroke", wanted[1][0])

    assert fits_the_width(page, 360)
    expect(page.locator(".confusion td").first).to_have_css("font-size", "12px")
    page.locator(".confusion td").last.scroll_into_view_if_needed()
    expect(page.locator(".confusion td").last).to_be_in_viewport()
    expect(page.locator(".confusion th[scope=row]").last).to_be_in_viewport()


@pytest.mark.parametrize(
    ("options", "label"),
    [
        (["--target", "amount", "--loss", "gamma", "--curves"], "factor on amount"),
        (["--target", "amount", "--loss", "huber", "--weight", "c"], "change in amount"),
        (["--target", "amount", "--quantile", 0.1, "--quantile", 0.9], "change in each quantile of amount"),
        (["--target", "high", "--loss", "squared_hinge"], "change in the score of high = 1"),
        (["--target", "high", "--target", "wide", "--task", "multilabel"], "odds ratio of each label"),
    ],
)
def test_every_loss_names_its_effects_and_expects_about_what_happens(tmp_path, page, options, label):
    X, noise = np.split(np.random.default_rng(0).standard_normal((1000, 6)), 2, axis=1)
    y = X[:, :1] + noise
    table = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "c": np.exp(X[:, 2] / 9), "amount": np.exp(y[:, 0] / 4)}
    )
    table = table.assign(high=(y[:, 0] > 0).astype(int), wide=(y[:, 1] ** 2 > 1).astype(int))
    page.goto(trained(tmp_path, table, "--features", "a", "--features", "b", *options, *QUICK)[1])
    assert label in texts(chart(page, "curve", "a"), "text")
    found, errors = report_data(page)["comparison"], np.array(curves_of(page)["a"]["errors"], float)
    np.testing.assert_allclose(found["actual"], found["expected"], atol=0.06)
    assert (np.nanmedian(errors, axis=1) > 0.01).all() and (np.nanmedian(errors, axis=1) < 2).all()


def test_the_factors_of_the_bands_are_printed(tariff, page):
    address, model, *_ = tariff
    page.goto(address)
    page.get_by_text("The effects as numbers").click()
    table = model.to_table()
    for _, band in table[(table["column"] == "age") & (table["kind"] == "band")].iterrows():
        cells = (
            section(page, "curves")
            .locator("tr", has=page.get_by_text(band["level"], exact=True))
            .locator("td")
        )
        name, _, factor, _, rows, _ = cells.all_inner_texts()
        assert (name, int(rows.replace(",", ""))) == ("age", band["rows"])
        assert float(factor.removeprefix("× ")) == pytest.approx(band["factor"], 0.006)
    assert fits_the_width(page, 390)


@pytest.mark.parametrize("kind", ["sparse", "pixels"])
def test_data_without_columns_has_a_lift_chart_from_some_of_its_blocks(tmp_path, page, monkeypatch, kind):
    monkeypatch.setattr("dpoly.jobs.report.READ_CELLS", 400_000)
    rng = np.random.default_rng(0)
    X = rng.integers(0, 256, (4000, 300), np.uint8)
    y = X[:, 0] > 127
    if kind == "sparse":
        rare = scipy.sparse.random_array((4000, 3000), density=0.001, rng=rng)
        dump_svmlight_file(
            scipy.sparse.hstack([X[:, :1] / 255, rare]).tocsr(), y, str(data := tmp_path / "t.svm")
        )
    else:
        data = plain_store(tmp_path / "s", X, y)
    result, address = trained(tmp_path, data, "--neurons", 0, "--alpha", 0.01, "--dtype", "float64")
    page.goto(address)
    gini = float(figure(page, "normalised Gini").inner_text())
    assert gini == pytest.approx(2 * result["validation"]["auc"] - 1, abs=0.02)
    expect(section(page, "lift")).to_contain_text("all 800 valid" if kind == "sparse" else "of the 800 valid")
    expect(page.locator(".curve")).to_have_count(0)
