"""The dashboard's page and the report, in headless Chromium."""

import json
import os
import shutil
import urllib.request

import numpy as np
import pytest
from helpers import dpoly, plain_store, quadratic, raw_table, source_of, two_classes
from playwright.sync_api import expect, sync_playwright

from dpoly import DpolyError
from dpoly.engine.cluster import ClusterBackend
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.monitor.dashboard import Runs

NAME = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def page():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        page.problems, page.requested = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        expect.set_options(timeout=30_000)
        yield page
        assert not page.problems
        assert page.evaluate("window.hacked") is None


def figure(scope, name):
    return scope.locator(f"dt:text-is('{name}') + dd").first


def test_the_page_follows_a_fit(client, page, no_driver_copy):
    root, seen = client.dashboard_link.removesuffix("/status"), []
    run = page.locator("section").first

    def watch(record):
        if record.phase == "loaded":
            page.goto(f"{root}/dpoly")
        elif record.phase == "fit":
            expect(figure(run, "rounds")).to_have_text(str(record.rounds))
            expect(run.locator(".status")).to_have_text("running")
            seen.append(figure(run, "neurons").inner_text())

    settings = Settings(n_neurons=3, alpha=0.01, block_size=1, tol=1e-3)
    result = fit(ClusterBackend(client), source_of(*two_classes()), settings, name=NAME, observers=[watch])
    assert seen[:3] == ["0", "1", "2"]
    expect(run.locator(".status")).to_have_text("finished")
    expect(run.locator("h2")).to_have_text(NAME)
    assert float(figure(run, "duality gap").inner_text()) == pytest.approx(
        result.model.result["gap"], rel=0.06
    )
    assert run.locator("svg polyline").count() >= 5
    assert all(url.startswith(root) for url in page.requested)
    for link in page.locator("nav a").all():
        assert urllib.request.urlopen(link.evaluate("a => a.href")).status == 200
    served = json.load(urllib.request.urlopen(f"{root}/dpoly/runs.json"))["runs"][0]
    assert (served["name"], served["records"][-1]["objective"]) == (NAME, result.model.result["objective"])
    assert sum(served["phase_seconds"].values()) == pytest.approx(result.history[-1].seconds)

    with pytest.raises(DpolyError):
        fit(ClusterBackend(client), source_of(np.ones((9, 2)), np.zeros(9, int)), settings)
    expect(run.locator(".status")).to_contain_text("failed: y has only one class")


def test_training_goes_on_without_the_page(client, monkeypatch):
    async def start(self, scheduler):
        raise AttributeError("dask has changed")

    monkeypatch.setattr(Runs, "name", "broken")
    monkeypatch.setattr(Runs, "start", start)
    with pytest.warns(UserWarning, match="page is not available"):
        model = fit(
            ClusterBackend(client), source_of(*two_classes()), Settings(n_neurons=1, alpha=0.1, tol=1e-2)
        ).model
    assert model.result["neurons"] == 1


def test_reports_stand_alone(tmp_path, page):
    X, y = quadratic(500)
    labels = np.array([NAME, "b", "c"])[np.digitize(y, [-1, 1])]
    for name, target, options in [("classes", labels, []), ("amounts", y, ["--alpha", 0.001])]:
        store, report = plain_store(tmp_path / name, X, target), tmp_path / f"{name}.html"
        command = ["train", store, "-o", tmp_path / "m", "--overwrite", "--neurons", 4, *options]
        assert (
            dpoly(*command, "--report", report, "--name", NAME)["objective"] == dpoly(*command)["objective"]
        )
        page.requested.clear()
        page.goto(report.as_uri())
        expect(page.locator("h2").first).to_have_text(NAME)
        expect(figure(page, "n_neurons")).to_have_text("4")
        validation = page.locator("section").last
        expect(figure(validation, "rows")).to_have_text("100")
        if name == "classes":
            assert validation.locator("polyline").count() == 3
            assert validation.locator("th").nth(1).inner_text() == NAME
            cells = np.array(validation.locator("td").all_inner_texts(), float).reshape(3, 3)
            assert np.trace(cells) / 100 == pytest.approx(float(figure(validation, "accuracy").inner_text()))
        else:
            assert validation.locator("circle").count() == 100
            assert 0.98 < float(figure(validation, "r2").inner_text()) < 1
        assert page.requested == [report.as_uri()]


def test_a_report_draws_the_curves_and_pairs_under_the_users_names(tmp_path, page):
    table, y = raw_table(600)
    table = table.assign(site=table["site"].replace("east", NAME)).rename(columns={"load": NAME})
    table.assign(amount=y).to_parquet(file := tmp_path / "t.parquet")
    options = "--curves", "--alpha", 0.01, "--neurons", 4, "--report", tmp_path / "r.html"
    dpoly("train", file, "--target", "amount", "-o", tmp_path / "m", *options)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator(".curve")).to_have_count(10)
    expect(page.locator(".curve h3").first).to_contain_text(NAME)
    expect(page.locator(".curve").first.locator("text").last).to_have_text("(missing)")
    expect(page.locator(".pair h3").first).to_contain_text(f"{NAME} × site")
    assert page.locator(".pair").first.locator("rect").count() == 41 * 4
