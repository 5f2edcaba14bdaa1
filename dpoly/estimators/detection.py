"""dpoly.detect."""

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
    """Find objects in photographs, as `dpoly detect` does, on the current client or else in this process.

    `model` is a fitted classifier or its file. `photos` is a path, a folder, a glob, a Pillow image or an array of
    pixels, or a list of those. One that is in memory is named by its position. The frame has the columns image, xmin,
    ymin, xmax, ymax and score, and its `attrs` hold the command's result.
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
