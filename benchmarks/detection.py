"""dpoly's pedestrian detector beside OpenCV's, on one core. SCENES is a folder of photographs with their boxes."""

import shutil
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
from harness.measuring import only_option, print_headings, print_row, scratch_argument, script, timed
from harness.running import command
from threadpoolctl import threadpool_limits

from dpoly import detect
from dpoly.models.model import load_model
from dpoly.vision.boxes import suppressed
from dpoly.vision.detector import Detector
from dpoly.vision.geometry import Geometry
from dpoly.vision.matching import Matches
from dpoly.vision.patches import open_image
from dpoly.vision.scenes import by_image, read_scenes

# A default threshold gives this many false alarms for each background photograph. The goal is at most 0.2, and half
# of that leaves room for chance.
ALARMS = 0.1
main = script(__doc__)


def opencv_detectors():
    """OpenCV's default people detector at two strides. Each comes with no default threshold."""
    import cv2

    cv2.setNumThreads(1)
    descriptor = cv2.HOGDescriptor()
    descriptor.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())
    return {f"OpenCV, stride {stride}": (partial(opencv, descriptor, stride), None) for stride in (8, 4)}


def opencv(descriptor, stride, image):
    """OpenCV's boxes and scores, after dpoly's suppression of overlaps.

    OpenCV's window is 128 pixels high, and a person fills 96 of them, so each window is shrunk to the person.
    """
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
    # The suppression expects log odds, which are about four times the margins of OpenCV's SVM.
    boxes, scores = suppressed(np.hstack([middle - half, middle + half]), 4 * np.ravel(scores))
    return np.column_stack([boxes.clip(0, image.size * 2), scores])


@main.command()
@click.argument("folder", metavar="SCENES")
@click.argument("models", nargs=-1)
@only_option(["dpoly", "OpenCV"])
def compare(folder, models, methods):
    """Score and time the dpoly model files MODELS, and OpenCV, on the test photographs."""
    if bool(models) != ("dpoly" in methods):
        raise click.UsageError("Give either model files or --only OpenCV.")
    scenes = read_scenes(Path(folder, "test"))
    true, methods = by_image(scenes.people), opencv_detectors() if "OpenCV" in methods else {}
    for model in models:
        detector = Detector.of(load_model(model))
        methods[model] = detector.detections, detector.threshold
    matches = {name: Matches(Geometry()) for name in methods}
    seconds, alarms = dict.fromkeys(methods, 0), dict.fromkeys(methods, 0)
    with threadpool_limits(1):
        for path in scenes.images:
            image = open_image(path)
            for name, (method, threshold) in methods.items():
                found, elapsed = timed(method, image)
                seconds[name] += elapsed
                matches[name].add(found, true[path])
                alarms[name] += np.sum(found[:, 4] >= threshold) if threshold and not true[path] else 0
    headings = "miss rate", "average precision", "ms a photograph", "recall", "false alarms a background"
    print_headings("detector", *headings)
    for name, (_, threshold) in methods.items():
        scores, milliseconds = (
            matches[name].summary(threshold or 0),
            1000 * seconds[name] / len(scenes.images),
        )
        figures = f"{scores['miss_rate']:.1%}", f"{scores['average_precision']:.3f}", f"{milliseconds:.0f}"
        at_threshold = f"{scores['recall']:.0%}", f"{alarms[name] / len(scenes.backgrounds):.2f}"
        print_row(name, *figures, *(at_threshold if threshold else ("", "")))


@main.command()
@click.argument("folder", metavar="SCENES")
@scratch_argument
def threshold(folder, scratch):
    """Choose the default thresholds on a third of the training photographs.

    The photographs are held out in runs of ten, because neighbouring files often show the same scene.
    """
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
        command("pedestrians", scenes, scratch, "--examples", 140_000, "--overwrite", *options)
        command("train", f"{scratch}/train.zarr", "-o", f"{scratch}/model", "--overwrite")
        # A model without mining may record no least height of a person, so the patches' own 72 pixels are given.
        found = detect(
            f"{scratch}/model",
            scenes / "test/backgrounds",
            threshold=0.01,
            min_height=None if options else 72,
        )
        print(options, found["score"].nlargest(round(ALARMS * found.attrs["photographs"])).min())


if __name__ == "__main__":
    main()
