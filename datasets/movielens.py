"""Join MovieLens-100K's ratings to its side tables, and split them 80/20 at random into train.csv and test.csv.

python datasets/movielens.py FOLDER

FOLDER has ml-100k.inter, ml-100k.user and ml-100k.item, as RecBole distributes them.
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

folder = Path(sys.argv[1])
ratings, users, items = (
    pd.read_csv(folder / f"ml-100k.{name}", sep="\t", dtype=str).rename(columns=lambda c: c.partition(":")[0])
    for name in ("inter", "user", "item")
)
items = items.assign(
    year=pd.to_numeric(items["release_year"], errors="coerce"), genres=items["class"].str.replace(" ", "|")
)
table = ratings.merge(users).merge(items).rename(columns={"user_id": "user", "item_id": "item"})
table = table[["user", "item", "age", "gender", "occupation", "zip_code", "year", "genres", "rating"]]
for name, rows in zip(("train", "test"), train_test_split(table, test_size=0.2, random_state=0), strict=True):
    rows.to_csv(folder / f"{name}.csv", index=False)
