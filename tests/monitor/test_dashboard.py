"""The dashboard's page, in a browser, on real clusters that work, stall, fail and end."""

import json
import re
import signal
import urllib.request

import numpy as np
import pandas as pd
import pytest
from browser import NAME, figure, fits_the_width
from distributed import Client
from helpers import dpoly, invoke, plain_store, quadratic, source_of, two_classes, until
from playwright.sync_api import expect
from processes import free_port, listening

from dpoly import DpolyError, load
from dpoly.engine.cluster import ClusterBackend
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.jobs.log import announced
from dpoly.monitor.dashboard import Runs, dask_setup
from dpoly.monitor.run import Run

# With these options, a fit runs for far longer than any test waits.
ENDLESS = ["--solver", "greedy", "--alpha", 0, "--neurons", 2000, "--tol", 0, "--max-iter", 3]


@pytest.fixture
def root(client):
    """The base URL of the shared cluster's dashboard, whose list of runs is emptied first."""
    client.register_plugin(Runs())
    client.cluster.scheduler.plugins[Runs.name].runs.clear()
    return client.dashboard_link.removesuffix("/status")


def card(page, name):
    """Locates the section of the page that shows the run called `name`."""
    return page.locator("section", has=page.get_by_role("heading", name=name, exact=True))


def served(root):
    """The runs that the dashboard serves as JSON."""
    return json.load(urllib.request.urlopen(f"{root}/dpoly/runs.json"))["runs"]


def test_the_page_follows_a_fit_and_keeps_focus_and_selection(client, root, page, no_driver_copy):
    run, seen = page.locator("section").first, []

    def watch(record):
        if record.phase == "loaded":
            page.goto(f"{root}/dpoly")
            expect(run.locator(".progress")).to_contain_text("whitening")
            expect(figure(run, "data")).to_have_text("600 rows of 6 features")
            run.get_by_text("Settings").click()
            expect(figure(run, "seed")).to_have_text("20261229")
            page.evaluate("getSelection().selectAllChildren(document.querySelector('section h2'))")
        elif record.phase == "fit" and record.step <= 3:
            expect(figure(run, "rounds")).to_have_text(str(record.rounds))
            expect(figure(run, "neurons")).to_have_text(str(record.neurons))
            expect(run.locator(".status")).to_have_text("running")
            expect(run.locator(".progress")).to_contain_text("stage 2 of 2")
            expect(run.locator("td", has_text="in memory")).to_have_count(1)
            seen.append(float(run.locator("progress").get_attribute("value")))

    settings = Settings(n_neurons=3, alpha=0.01, block_size=1, tol=1e-3, seed=20261229)
    result = fit(ClusterBackend(client), source_of(*two_classes()), settings, name=NAME, observers=[watch])
    assert 0 < seen[0] < seen[1] < seen[2] < 1
    expect(run.locator(".status")).to_have_text("finished")
    assert page.evaluate("[document.activeElement.textContent, String(getSelection())]") == ["Settings", NAME]
    expect(figure(run, "validation score")).to_have_text("none")
    expect(run).to_contain_text("Stop reason: max_neurons. Every neuron is in use.")
    assert all(url.startswith(root) for url in page.requested)
    for link in page.locator("nav a").all():
        assert urllib.request.urlopen(link.evaluate("a => a.href")).status == 200
    (found,) = served(root)
    assert {
        "id",
        "name",
        "status",
        "settings",
        "client",
        "started",
        "records",
        "phase_seconds",
    } <= found.keys()
    assert found["records"][-1]["objective"] == result.model.result["objective"]
    assert sum(found["phase_seconds"].values()) == pytest.approx(result.seconds)

    with pytest.raises(DpolyError):
        fit(ClusterBackend(client), source_of(np.ones((9, 2)), np.zeros(9, int)), settings)
    expect(run.locator(".alert")).to_contain_text("failed: y has only one class")


def test_runs_are_compared_and_every_figure_is_the_commands(tmp_path, client, root, page):
    store = plain_store(tmp_path / "s", *two_classes(400, 25, noise=1))
    train = ["train", store, "--scheduler", client.scheduler.address, "--neurons", 6]
    results = {
        str(alpha): dpoly(*train, "-o", tmp_path / str(alpha), "--alpha", alpha, *more)
        for alpha, more in (("auto", []), (0.02, []), (0.0001, ["--report", tmp_path / "r.html"]))
    }

    def check(name):
        result, run = results[name], card(page, name)
        expect(figure(run, "validation accuracy")).to_have_text(f"{result['validation']['score']:.2%}")
        expect(figure(run, "rounds")).to_have_text(str(result["rounds"]))
        expect(figure(run, "seconds")).to_have_text(f"{result['fit_seconds']:.3g}")
        expect(figure(run, "alpha")).to_have_text(f"{result['alpha']:.4g}")
        assert (
            dpoly("inspect", tmp_path / name)["validation"]
            == load(tmp_path / name).validation_
            == result["validation"]
        )

    page.goto((tmp_path / "r.html").as_uri())
    check("0.0001")
    page.goto(f"{root}/dpoly")
    for name in results:
        check(name)
    table = page.get_by_role("table", name="Runs")
    assert "alpha" in (headings := table.locator("th").all_inner_texts()) and "depth" not in headings
    table.get_by_role("button", name="validation score").click()
    ranked = sorted(results, key=lambda name: results[name]["validation"]["score"])[::-1]
    expect(table.locator("a")).to_have_text(ranked)
    for name in results:
        table.get_by_label(f"Draw {name}").check()
    expect(page.locator(".comparison figure").first.locator(".legend span")).to_have_text(list(results))

    card(page, "auto").get_by_text("Training charts", exact=True).click()
    card(page, "auto").locator(".chosen circle").hover(force=True)
    expect(card(page, "auto").locator("[aria-label=tip]").first).to_contain_text("kept")
    assert fits_the_width(page, 360)


def test_runs_show_their_data_options_and_metrics_and_ticks_outlast_a_reload(tmp_path, client, root, page):
    X, y = quadratic(300, 3)
    claims = np.random.default_rng(0).poisson(np.exp(X[:, 0]))
    pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y, claims=claims).to_parquet(
        file := tmp_path / "t.parquet"
    )
    runs = {
        "poor counts": ("--target", "claims", "--loss", "poisson", "--drop", "y", "--drop", "a"),
        "good amounts": ("--target", "y", "--drop", "claims"),
        "good counts": ("--target", "claims", "--loss", "poisson", "--drop", "y"),
        "poor amounts": ("--target", "y", "--drop", "claims", "--drop", "a", "--drop", "b"),
    }
    for name, options in runs.items():
        there = "--scheduler", client.scheduler.address
        dpoly("train", file, "-o", tmp_path / name, "--neurons", 2, "--no-curves", *options, *there)
    page.goto(f"{root}/dpoly")
    table = page.get_by_role("table", name="Runs")
    expect(table.locator("td[data-label='--target']")).to_have_text(["y", "claims", "y", "claims"])
    expect(table.locator("td[data-label='--drop']")).to_have_text(["claims, a, b", "y", "claims", "y, a"])

    table.get_by_role("button", name="validation score").click()
    expect(table.locator("a")).to_have_text(["good counts", "poor counts", "good amounts", "poor amounts"])
    expect(table.locator(".new-group a")).to_have_text("good amounts")

    for name in ("good counts", "good amounts"):
        table.get_by_label(f"Draw {name}").check()
    page.reload()
    expect(table.locator("tr:has(:checked) a")).to_have_text(["good counts", "good amounts"])
    expect(page.locator(".comparison h3")).to_contain_text(["Validation R²", "share of deviance explained"])


def test_a_live_poisson_fit_names_its_metric_and_once_interrupted_says_how_far_it_got(
    tmp_path, client, root, page
):
    X = np.random.default_rng(0).standard_normal((300, 3))
    source, settings = source_of(X, np.round(np.exp(X[:, 0]))), Settings(n_neurons=2, loss="poisson")
    backend, shown = ClusterBackend(client), page.locator("section").first

    def interrupt(record):
        if record.step == 2:
            page.goto(f"{root}/dpoly")
            expect(shown.locator("h3").first).to_have_text("Validation share of deviance explained")
            expect(shown.locator(".status")).to_have_text("running")
            assert "R²" not in shown.inner_text()
            raise KeyboardInterrupt

    checkpoints = Checkpoints(tmp_path / "kept", settings)
    with pytest.raises(KeyboardInterrupt), announced(backend, Run("train", "m", output="m.dpoly")) as run:
        fit(backend, source, settings, observers=[interrupt], run=run, checkpoints=checkpoints)
    expect(shown.locator(".status")).to_have_text("interrupted")
    expect(shown.locator(".ending")).to_contain_text(
        re.compile(r"It stopped while .* after step 2, with about")
    )
    expect(shown.locator(".ending")).to_contain_text(
        f"The model was not saved to m.dpoly. A checkpoint is in {tmp_path / 'kept'}."
    )
    assert "so far" not in shown.inner_text()
    assert not shown.locator("progress").count() and not figure(shown, "model").count()

    with (
        pytest.raises(OSError),
        announced(backend, Run("predict", "p", output="p.csv", activity="predicting")),
    ):
        raise OSError("Cannot read s3://name:secret@bucket/rows?signature=secret.")
    expect(shown.locator(".alert")).to_have_text("failed: Cannot read s3://bucket/rows.")
    expect(shown.locator(".ending")).to_have_text(
        "It stopped while predicting. The output p.csv was not completed."
    )

    writing = Run("train", "r", output="m.dpoly", activity="writing the report")
    with pytest.raises(KeyboardInterrupt), announced(backend, writing):
        raise KeyboardInterrupt
    expect(shown.locator(".ending")).to_contain_text("The model is in m.dpoly. The report was not written.")


def test_other_commands_appear_and_a_failed_save_is_a_failure(tmp_path, client, root, page, monkeypatch):
    X, y = two_classes()
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(file := tmp_path / "t.csv", index=False)
    monkeypatch.setattr("dpoly.jobs.reader.SMALLEST_BYTES", 100)
    there = "--scheduler", client.scheduler.address
    dpoly("import", file, store := tmp_path / "s", "--target", "y", *there)
    dpoly("vca", store, "-o", tmp_path / "v", "--max-degree", 2, "--tol", 0.5, *there)
    dpoly("predict", tmp_path / "v", store, "-o", tmp_path / "p.csv", *there)
    # The output folder is replaced by a file after the fit has begun, so that saving the model fails. The model is
    # then kept in the current folder.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "dpoly.jobs.fit.network_twins", lambda *_: ((tmp_path / "out").rmdir(), (tmp_path / "out").touch())[1]
    )
    assert invoke("train", store, "-o", tmp_path / "out/m", "--alpha", 0.1, *there).exit_code == 1
    page.goto(f"{root}/dpoly")
    expect(page.locator("td[data-label=command]")).to_have_text(["train", "predict", "vca", "import"])
    expect(page.locator("td[data-label=state]")).to_have_text(["failed", "finished", "finished", "finished"])
    expect(page.locator(".ending")).to_contain_text("It stopped while saving the model")
    expect(page.locator(".ending")).to_contain_text(f"The model was not saved to {tmp_path / 'out/m'}.")
    assert len(list(tmp_path.glob("m-kept-*"))) == 1


def test_a_resumed_fit_keeps_its_curves_and_a_long_one_its_card(tmp_path, client, root):
    backend, source, settings = ClusterBackend(client), source_of(*two_classes()), Settings(n_neurons=2)

    def interrupt(record):
        if record.step == 3:
            raise KeyboardInterrupt

    def short_fits(record):
        for i in range(21 * (record.step == 4)):
            news = Run("train", f"short {i}", status="finished").figures() | {"client": "", "first_record": 0}
            client.log_event("dpoly", news)

    with pytest.raises(KeyboardInterrupt):
        fit(backend, source, settings, observers=[interrupt], checkpoints=Checkpoints(tmp_path, settings))
    assert served(root)[0]["status"] == "interrupted"
    result = fit(
        backend,
        source,
        settings,
        name="long",
        observers=[short_fits],
        checkpoints=Checkpoints(tmp_path, settings),
    )
    assert len(runs := served(root)) == 20 and runs[-1]["name"] == "long"
    assert [record["step"] for record in runs[-1]["records"]] == [record.step for record in result.history]
    assert {1, 2, 3} < {record.step for record in result.history}


def test_stalls_and_losses_are_told_truthfully_under_a_prefix(tmp_path, processes, page):
    options = "--preload", dask_setup.__module__, "--dashboard-prefix", "/team/dask"
    scheduler, worker = processes.scheduler(*options), processes.worker()
    store = plain_store(tmp_path / "s", *two_classes(60_000, 80))
    driver = processes.dpoly(
        "train",
        store,
        "-o",
        "m",
        "--scheduler-file",
        processes.scheduler_file,
        *ENDLESS,
        env={"DASK_DPOLY__WORKER_SILENCE": "8s"},
    )
    until(lambda: listening(processes.port))
    page.goto(f"http://{processes.dashboard}/team/dask/dpoly/")
    run, connection = page.locator("section").last, page.locator("#connection")
    assert urllib.request.urlopen(page.locator("nav a").first.evaluate("a => a.href")).status == 200
    for process, state, words in (
        (worker, "waiting", "has been silent for"),
        (driver, "stale", "No news from the driver for"),
        (scheduler, "unknown", "The last news of this run is"),
    ):
        expect(figure(run, "rows in use")).to_have_text("60,000")
        process.send_signal(signal.SIGSTOP)
        expect(run.locator(".alert")).to_contain_text(words)
        assert run.locator(".status").inner_text() == state and not figure(run, "rows per second").count()
        if process is not scheduler:
            process.send_signal(signal.SIGCONT)
    expect(connection).to_contain_text("has not answered for")
    scheduler.send_signal(signal.SIGCONT)
    expect(run.locator("td", has_text="in memory")).to_have_count(1)
    worker.kill()
    expect(run.locator("td .status")).to_have_text("lost")
    expect(run.locator("summary", has_text="Workers")).to_have_text("Workers, 1 lost")
    for process in (scheduler, driver, worker):
        process.kill()
        process.wait()
    processes.scheduler(*options[2:])
    expect(connection).to_contain_text("answers, but has no dpoly page yet")
    with Client(processes.address) as client, pytest.raises(DpolyError):
        fit(ClusterBackend(client), source_of(np.ones((0, 2)), np.zeros(0)), Settings())
    expect(page.locator("section .title .status")).to_have_text(["failed", "lost"])
    expect(run.locator(".ending")).to_contain_text("By then, the model had not been saved to m.")
    expect(connection).to_have_text("")


def test_a_local_cluster_that_ends_leaves_the_finished_run(tmp_path, processes, page):
    store, address = plain_store(tmp_path / "s", *two_classes(30_000, 80)), f"127.0.0.1:{free_port()}"
    driver = processes.dpoly(
        "train",
        store,
        "-o",
        "m",
        "--workers",
        1,
        "--dashboard-address",
        address,
        *ENDLESS,
        "--max-seconds",
        2,
    )
    page.goto(next(line for line in driver.stderr if line.startswith("Dashboard:")).split()[1])
    driver.communicate()
    expect(page.locator("#connection")).to_have_text("The cluster has shut down. These are its runs.")
    expect(page.locator("section .status")).to_have_text("finished")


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
