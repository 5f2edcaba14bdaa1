"""Rebuild Frappe's training rows from its log, and write all three splits as libsvm and as CSV.

python datasets/frappe.py FOLDER

FOLDER has frappe.csv, frappe.validation.libfm and frappe.test.libfm.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
log = pd.read_csv(folder / "frappe.csv", sep="\t", keep_default_na=False).drop(columns="cnt")

# The published libfm files identify each value by a number. The numbers run through the log's columns in
# turn, and within a column in order of first appearance. The log is numbered in the same way here.
names, numbered = [], pd.DataFrame()
for field in log:
    codes, values = pd.factorize(log[field])
    numbered[field] = codes + len(names)
    names += list(values)
splits = {
    name: pd.read_csv(folder / f"frappe.{name}.libfm", sep=" ", names=["used", *log], dtype=str).map(
        lambda cell: int(cell.partition(":")[0])
    )
    for name in ("validation", "test")
}


def without_held_out(rows, held, keys):
    """Removes one of `rows` for each row of `held` that has the same values in the columns `keys`."""
    rows, held = (each.assign(copy=each.groupby(keys).cumcount()) for each in (rows, held))
    found = rows.merge(held[[*keys, "copy"]], how="left", indicator=True)
    return found[found["_merge"] == "left_only"][list(log)]


# The training rows are those that the validation and test sets leave over. Each log entry gives one positive
# row, and two negative rows whose item is drawn from those that the user never used.
held = pd.concat(splits.values(), ignore_index=True)
positives = without_held_out(numbered, held[held["used"] > 0], list(log))
negatives = without_held_out(
    pd.concat([numbered] * 2, ignore_index=True), held[held["used"] < 0], list(log.columns.drop("item"))
)
for user, rows in negatives.groupby("user").groups.items():
    unused = np.setdiff1d(numbered["item"], numbered["item"][numbered["user"] == user])
    negatives.loc[rows, "item"] = rng.choice(unused, len(rows))
splits["train"] = pd.concat([positives.assign(used=1), negatives.assign(used=-1)]).sample(
    frac=1, random_state=0
)

for name, rows in splits.items():
    cells = pd.concat([rows["used"], rows[list(log)].astype(str) + ":1"], axis=1)
    cells.to_csv(folder / f"{name}.libsvm", sep=" ", header=False, index=False)
    table = rows[list(log)].map(names.__getitem__).assign(used=(rows["used"] > 0).astype(int))
    table.to_csv(folder / f"{name}.csv", index=False)
    print(f"{name}: {table['used'].sum():,} positives and {(1 - table['used']).sum():,} negatives")
