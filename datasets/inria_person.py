"""Copy the INRIA Person data set into the folder layout that `dpoly pedestrians` reads.

python datasets/inria_person.py INRIAPerson SCENES
"""

import csv
import re
import shutil
import sys
from pathlib import Path

archive, scenes = map(Path, sys.argv[1:])
for split in ("Train", "Test"):
    source, target = archive / split, scenes / split.lower()
    shutil.copytree(source / "pos", target / "people")
    shutil.copytree(source / "neg", target / "backgrounds")
    with (target / "boxes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "xmin", "ymin", "xmax", "ymax"])
        for notes in sorted((source / "annotations").glob("*.txt")):
            boxes = re.findall(
                r"Bounding box.*: \((\d+), (\d+)\) - \((\d+), (\d+)\)", notes.read_text("latin-1")
            )
            writer.writerows([f"{notes.stem}.png", *box] for box in boxes)
