"""dpoly's pedestrian detector beside OpenCV's, on one core.

python benchmarks/detection.py compare SCENES MODEL...   # Scores and times on the test photographs.
python benchmarks/detection.py threshold SCENES SCRATCH  # Default thresholds, from the training photographs alone.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path

import cv2
import data
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dpoly import detect
from dpoly.models.model import load_model
from dpoly.vision.boxes import suppressed
from dpoly.vision.detector import Detector
from dpoly.vision.geometry import Geometry
from dpoly.vision.matching import Matches
from dpoly.vision.patches import open_image
from dpoly.vision.scenes import by_image, read_scenes

# The goal is at most 0.2 false alarms a background. Half of that leaves room for chance.
ALARMS = 0.1


def opencv(descriptor, stride, image):
    """Its person is 96 pixels high in a window of 128. It gets dpoly's suppression of overlaps."""
    if image.height < 128 or image.width < 64:
        return np.empty((0, 5))
    windows, scores = descriptor.detectMultiScale(
        np.asarray(image),
        hitThreshold=-1,
        winStride=(stride, stride),
        padding=(16, 16),
        scale=1.09,
        groupThreshold=0,
    )
    windows = np.reshape(windows, (-1, 4))
    middle, half = windows[:, :2] + windows[:, 2:] / 2, windows[:, 3:] * 0.375 * [0.41, 1]
    # Its margins are about a quarter of log odds.
    boxes, scores = suppressed(np.hstack([middle - half, middle + half]), 4 * np.ravel(scores))
    return np.column_stack([boxes.clip(0, image.size * 2), scores])


def compare(folder, *models):
    scenes = read_scenes(Path(folder, "test"))
    true, descriptor = by_image(scenes.people), cv2.HOGDescriptor()
    descriptor.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())
    cv2.setNumThreads(1)
    methods = {f"OpenCV, stride {stride}": (partial(opencv, descriptor, stride), None) for stride in (8, 4)}
    for model in models:
        detector = Detector.of(load_model(model))
        methods[model] = detector.detections, detector.threshold
    matches, seconds, alarms = (
        {name: Matches(Geometry()) for name in methods},
        dict.fromkeys(methods, 0),
        dict.fromkeys(methods, 0),
    )
    with threadpool_limits(1):
        for path in scenes.images:
            image = open_image(path)
            for name, (method, threshold) in methods.items():
                start = time.perf_counter()
                found = method(image)
                seconds[name] += time.perf_counter() - start
                matches[name].add(found, true[path])
                alarms[name] += np.sum(found[:, 4] >= threshold) if threshold and not true[path] else 0
    print(
        "| detector | miss rate | average precision | ms a photograph | recall | false alarms a background |"
    )
    for name, (_, threshold) in methods.items():
        scores = matches[name].summary(threshold or 0)
        usual = f"{scores['recall']:.0%} | {alarms[name] / len(scenes.backgrounds):.2f}" if threshold else "|"
        print(
            f"| {name} | {scores['miss_rate']:.1%} | {scores['average_precision']:.3f} | "
            f"{1000 * seconds[name] / len(scenes.images):.0f} | {usual} |"
        )


def threshold(folder, scratch):
    """A third of the training photographs is held out, in runs of ten, since neighbours often show one scene."""
    source, scenes = Path(folder, "train"), Path(scratch, "scenes")
    for kind in ("people", "backgrounds"):
        for i, path in enumerate(sorted((source / kind).iterdir())):
            (target := scenes / ("train" if i // 10 % 3 else "test") / kind).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, target)
    boxes = pd.read_csv(source / "boxes.csv")
    for split in (scenes / "train", scenes / "test"):
        boxes[[(split / name).exists() for name in boxes["image"]]].to_csv(split / "boxes.csv", index=False)
    for options in (["--mine"], []):
        data.command("pedestrians", scenes, scratch, "--examples", 140_000, "--overwrite", *options)
        data.command("train", f"{scratch}/train.zarr", "-o", f"{scratch}/model", "--overwrite")
        # An unmined model may name no least height, and then scans from the photograph's own scale.
        found = detect(
            f"{scratch}/model",
            scenes / "test/backgrounds",
            threshold=0.01,
            min_height=None if options else 72,
        )
        print(options, found["score"].nlargest(round(ALARMS * found.attrs["photographs"])).min())


if __name__ == "__main__":
    {"compare": compare, "threshold": threshold}[sys.argv[1]](*sys.argv[2:])
