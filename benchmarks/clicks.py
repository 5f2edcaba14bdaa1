"""dpoly beside factorization machines and boosted trees, on clicks and ratings. Each fit has one thread."""

import itertools
import time
from dataclasses import dataclass

import click
import numpy as np
import pandas as pd
import scipy.sparse
from harness.measuring import grid, on_each_core, only_option, print_headings, print_row, script
from methods import clicks
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder

# For each data set: its folder, its target, and the columns to use, where None means all of them.
TABLES = {
    "frappe": ("frappe", "used", None),
    "movielens": ("ml-100k", "rating", ["user", "item"]),
    "movielens-side": ("ml-100k", "rating", None),
}
# For each method: its function, and the candidate settings to choose from.
METHODS = {
    "dpoly": (clicks.dpoly, [{}]),
    "dpoly, layers=0": (clicks.dpoly, [{"layers": 0}]),
    "PyTorch FM": (clicks.pytorch, grid(rate=[0.05, 0.2], decay=[3e-4, 2e-3, 0.02, 0.08, 0.2])),
    "myFM": (clicks.my_fm, [{"rank": 32}]),
    "Vowpal Wabbit": (clicks.vowpal, grid(rate=[0.1, 0.5], rank=[4, 16])),
    "LightGBM": (clicks.lightgbm, grid(leaves=[31, 255], one_hot=[False, True])),
}
main = script(__doc__)


@dataclass(frozen=True)
class Rows:
    """The same rows as a frame and as a one-hot matrix. `fields` gives the frame's column for each column of X."""

    frame: pd.DataFrame
    X: scipy.sparse.csr_matrix
    y: np.ndarray
    fields: np.ndarray

    def __getitem__(self, part):
        return Rows(self.frame[part], self.X[part], self.y[part], self.fields)

    @property
    def classifies(self):
        return self.y.dtype == bool


def read(folder, name):
    place, target, columns = TABLES[name]
    train, test = (pd.read_csv(f"{folder}/{place}/{part}.csv", dtype=str) for part in ("train", "test"))
    table = pd.concat([train, test], ignore_index=True)
    y, frame = table.pop(target).to_numpy(float), table[columns or list(table)].astype("category")
    parts = [OneHotEncoder().fit_transform(frame[[c]]) for c in frame if c != "genres"]
    if "genres" in frame:
        frame = frame.assign(genres=table["genres"].str.split("|"), **table[["age", "year"]].astype(float))
        parts.append(MultiLabelBinarizer(sparse_output=True).fit_transform(frame["genres"]))
    fields = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    rows = Rows(frame, scipy.sparse.hstack(parts, "csr", "f8"), y > 0 if target == "used" else y, fields)
    return rows[: len(train)], rows[len(train) :]


def loss(y, predictions):
    return (metrics.log_loss if y.dtype == bool else metrics.root_mean_squared_error)(y, predictions)


def best_epoch(epochs, y, patience=3):
    """The lowest loss and its epoch. Training stops after `patience` epochs without a lower loss."""
    losses = []
    for predictions in epochs:
        losses.append(loss(y, predictions))
        if len(losses) > np.argmin(losses) + patience:
            break
    return min(losses), int(np.argmin(losses)) + 1


def measure(folder, name, method):
    """The cells of one method's row of results. The times are processor seconds."""
    (training, test), (run, candidates) = read(folder, name), METHODS[method]
    held = np.random.default_rng(0).random(len(training.y)) < 0.1
    settings, epochs, start = candidates[0], 1, time.process_time()
    if len(candidates) > 1:
        found = [best_epoch(run(training[~held], training[held], **c), training.y[held]) for c in candidates]
        settings, epochs = candidates[found.index(min(found))], min(found)[1]
    tuning, start = time.process_time() - start, time.process_time()
    *_, predictions = itertools.islice(run(training, test, **settings), epochs)
    seconds = time.process_time() - start
    auc = f"{metrics.roc_auc_score(test.y, predictions):.4f}" if test.classifies else ""
    figures = f"{loss(test.y, predictions):.4f}", auc, f"{seconds:.1f}", f"{tuning:.0f}"
    return name, method, *figures, settings, epochs


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(TABLES)))
@only_option(METHODS)
def compare(folder, names, methods):
    """Compare on the folders frappe and ml-100k in FOLDER, as the scripts in datasets/ leave them.

    A peer's settings and epochs are chosen on a tenth of the training rows. It is then fitted on all of them.
    """
    rows = on_each_core(measure, itertools.product([folder], names or TABLES, methods))
    print_headings("data", "method", "loss", "AUC", "seconds", "seconds of tuning", "settings", "epochs")
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
