"""The public function `dpoly.detect`, which finds objects in photographs."""

import os
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dpoly.engine.connect import current_backend
from dpoly.errors import DpolyError, require
from dpoly.files import Location
from dpoly.jobs.detect import Detection, Photograph, find_photographs
from dpoly.jobs.log import announced
from dpoly.models.model import load_model
from dpoly.monitor.progress import Progress
from dpoly.monitor.run import Run
from dpoly.vision.detector import Detector
from dpoly.vision.patches import upright


def detect(
    model: Any,
    photos: Any,
    *,
    threshold: float | None = None,
    min_height: float | None = None,
    suppress: bool = True,
    draw: Location | None = None,
    boxes: Location | None = None,
    object_name: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Find objects in photographs, as the command `dpoly detect` does.

    The photographs are scanned at many scales with a classifier of windows. The work runs on the current
    `distributed.Client`, or in this process if there is none. This needs the `images` extra.

    Parameters
    ----------
    model : GECOClassifier, str or path-like
        A classifier that was trained on a store from `dpoly pedestrians`, or its model file.
    photos : str, path-like, PIL.Image.Image, ndarray, or a list of those
        Files, folders, globs or URLs, or images in memory. An array has the shape (height, width) or (height,
        width, 3), and holds uint8 or floats from 0 to 1. An image in memory is named by its position in the list.
    threshold : float, default=None
        The lowest score of a box that is returned. By default it is 0.4 for a model that was trained with mined
        negatives (`--mine`), and 0.75 for any other.
    min_height : float, default=None
        The height in pixels of the smallest object to look for. By default it is about that of the smallest
        training boxes, or half the photograph's height if that is less, but not below that of the box in the
        model's window. Raise it for large photographs, which saves time and false alarms.
    suppress : bool, default=True
        Whether to merge overlapping windows into one box. With False, every window is listed with its own
        probability.
    draw : str or path-like, default=None
        A folder in which to write each photograph with its boxes drawn.
    boxes : str or path-like, default=None
        A table of true boxes, or Pascal VOC files, to score the detections against.
    object_name : str, default=None
        The name of the objects to take from `boxes`: their name in Pascal VOC files (by default `person`), or
        their value in a table's column `label` or `class`.
    overwrite : bool, default=False
        Whether to replace existing pictures in `draw`.

    Returns
    -------
    pandas.DataFrame
        A row for each box, with the columns `image`, `xmin`, `ymin`, `xmax`, `ymax` and `score`. Coordinates are
        pixels of the photograph after any EXIF rotation. The frame's `attrs` hold the command's result, which
        includes the counts `photographs` and `detections`, and the names of `unreadable` photographs. With
        `boxes`, they also hold `miss_rate`, `average_precision`, `recall` and `false_alarms`.

    Examples
    --------
    >>> import dpoly
    >>> found = dpoly.detect("coins.dpoly", "scenes/test", threshold=0.5)  # doctest: +SKIP
    >>> found.attrs["detections"] == len(found)  # doctest: +SKIP
    True
    """
    if not isinstance(model, str | os.PathLike):
        check_is_fitted(model)
    detector = Detector.of(load_model(model) if isinstance(model, str | os.PathLike) else model.model_)
    photographs = []
    is_one = (
        isinstance(photos, str | os.PathLike)
        or hasattr(photos, "convert")
        or getattr(photos, "ndim", 4) in (2, 3)
    )
    for position, photo in enumerate([photos] if is_one else photos):
        is_path = isinstance(photo, str | os.PathLike)
        photographs += (
            find_photographs([os.fspath(photo)], draw)
            if is_path
            else [Photograph(str(position), _as_image(photo))]
        )
    photographs = list({each.name: each for each in photographs}.values())
    if not photographs:
        raise DpolyError("There are no photographs.")
    job = Detection(
        detector,
        photographs,
        threshold=threshold,
        min_height=min_height,
        suppress=suppress,
        draw=draw,
        boxes=boxes,
        kind=object_name,
        overwrite=overwrite,
    )
    with (
        announced(backend := current_backend(), Run("detect", "detect")) as run,
        Progress(quiet=True) as progress,
    ):
        progress.run, run.result = run, job.summary
        batches = list(job.batches(backend, progress))
    frame = pd.DataFrame(
        {
            fields[0].name: np.concatenate([field.values for field in fields])
            for fields in zip(*batches, strict=True)
        }
    )
    frame.attrs = dict(job.summary)
    return frame


def _as_image(photo: Any) -> Any:
    """Convert a Pillow image or an array of pixels to a Pillow image, with any EXIF rotation applied."""
    if hasattr(photo, "convert"):
        try:
            return upright(photo)
        except (OSError, DpolyError) as error:
            raise DpolyError(f"Cannot read an image ({error}). Convert or remove it.") from error
    pixels = np.asarray(photo)
    if pixels.dtype.kind == "f" and pixels.size and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(255 * pixels).astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise DpolyError(
            f"A photograph is (height, width) or (height, width, 3), as uint8 or as floats from 0 to 1. This one is "
            f"{pixels.shape}, as {pixels.dtype}."
        )
    return require("PIL.Image", "images").fromarray(pixels)
