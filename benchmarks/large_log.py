"""dpoly and a factorization machine in PyTorch, on a generated click log of five million rows.

`train` reads the files that `generate` writes.
"""

import itertools
import time
from pathlib import Path

import click
import numpy as np
import psutil
from data.click_log import ClickLog, one_hot
from harness import running
from harness.measuring import script, timed
from sklearn.metrics import log_loss

ROWS, FILE_ROWS, VALUES = 5_000_000, 250_000, 1_200_000
# The seeds of each set of rows. One seed gives the rows of one file.
SEEDS = {"log": range(ROWS // FILE_ROWS), "validation": [1000], "test": [1001]}
FM_SETTINGS = [
    *(f"Adagrad,{each}" for each in ("0.01,0.0003", "0.02,0.0001", "0.02,0.001", "0.05,0.005")),
    *(f"SparseAdam,{each}" for each in ("0.001,0.0003", "0.003,0.0003")),
]
main = script(__doc__)


@main.command()
@click.argument("scratch")
def generate(scratch):
    """Write the log and a test file under SCRATCH."""
    log = ClickLog(VALUES)
    (folder := Path(scratch) / "log").mkdir(parents=True)
    for part in SEEDS["log"]:
        values, _, clicks = log.draw(FILE_ROWS, part)
        log.write(folder / f"{part}.csv", values, clicks)
    values, chance, clicks = log.draw(FILE_ROWS, *SEEDS["test"])
    log.write(f"{scratch}/test.csv", values, clicks)
    print(f"The true probabilities have a log loss of {log_loss(clicks, chance):.4f}.")


def watched(*arguments):
    """A command's result, its seconds, the peak memory of all its processes, and the bytes sent over loopback."""
    sent, start, peak = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.perf_counter(), 0
    process = running.start(*arguments, "--overwrite")
    while process.poll() is None:
        try:
            own = psutil.Process(process.pid)
            peak = max(peak, sum(each.memory_info().rss for each in (own, *own.children(recursive=True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent
    return running.result(process), time.perf_counter() - start, peak, sent


@main.command()
@click.argument("scratch")
def train(scratch):
    """Import the log, train on two workers, and score the test file, with dpoly's commands."""
    store, model = f"{scratch}/log.zarr", f"{scratch}/log.dpoly"
    result, seconds, peak, _ = watched("import", f"{scratch}/log", store, "--target", "click")
    print(f"import: {result['features']:,} features, {seconds:.0f} s, {peak / 1e9:.1f} GB", flush=True)
    fit, seconds, peak, sent = watched("train", store, "-o", model, "--neurons", 16, "--workers", 2)
    print(f"train: {seconds:.0f} s, {peak / 1e9:.1f} GB, {sent / fit['rounds'] / 1e6:.0f} MB a round; {fit}")
    scores = running.command("evaluate", model, f"{scratch}/test.csv", "--workers", 0)
    print(f"log loss {scores['log_loss']:.4f}, AUC {scores['auc']:.4f}")


@main.command()
@click.argument("settings", nargs=-1)
def fm(settings):
    """Train the PyTorch FM until its validation loss rises. Each of SETTINGS is OPTIMIZER,RATE,DECAY.

    The rows are those that `generate` writes. They are drawn again, with one feature for each value.
    """
    from methods.torch_fm import FactorizationMachine, padded

    log, sets = ClickLog(VALUES), {}
    width = log.starts[-1]
    for name, seeds in SEEDS.items():
        values, _, clicks = map(
            np.concatenate, zip(*(log.draw(FILE_ROWS, seed) for seed in seeds), strict=True)
        )
        sets[name] = padded(one_hot(values, width)), clicks
    for setting in settings or FM_SETTINGS:
        optimizer, rate, decay = setting.split(",")
        model = FactorizationMachine(width, True, 16, float(rate), float(decay), 4096, optimizer)
        best, seconds = np.inf, 0
        for epoch in itertools.count(1):
            seconds += timed(model.epoch, *sets["log"])[1]
            held, test = (log_loss(y, model.predict(rows)) for rows, y in (sets["validation"], sets["test"]))
            print(
                f"{setting}, epoch {epoch}, {seconds:.0f} s: validation {held:.4f}, test {test:.4f}",
                flush=True,
            )
            if held > best:
                break
            best = held


if __name__ == "__main__":
    main()
