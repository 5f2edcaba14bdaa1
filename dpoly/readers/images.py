"""Reads folders of images, with one subfolder for each class. A row's id is its file's path within the folder."""

import os
from functools import partial
from typing import Any

import numpy as np

from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.readers.locate import HIDDEN_AMONG_PHOTOGRAPHS, files_under
from dpoly.readers.opening import opened
from dpoly.readers.stream import PART_BYTES, Request, Rows, Section, Stream
from dpoly.vision.geometry import CELL
from dpoly.vision.hog import hog
from dpoly.vision.patches import open_image
from dpoly.vision.scenes import IMAGE_SUFFIXES

# Images are refused if 3 x height x width exceeds this number.
MAX_FEATURES = 2**20
# Up to this many evenly spaced images are opened to decide between RGB and greyscale features.
SAMPLE = 50


def is_image(file: str) -> bool:
    return "." + file.lower().rpartition(".")[2] in IMAGE_SUFFIXES


def read(request: Request) -> Stream:
    found = _images([file.url for file in request.files])
    if not found:
        raise DpolyError(f"There are no images in {request.files[0].url}.")
    if request.labelled and (loose := [name for _, name in found if "/" not in name]):
        raise DpolyError(
            f"The image {loose[0]} is in no subfolder. Put each in one that is named after its class."
        )
    if request.labelled and {"train", "test"} <= {name.partition("/")[0].lower() for _, name in found}:
        raise DpolyError("The folders train and test would become classes. Import each of them by itself.")
    trained = request.like and request.like.reading.get("image_size")
    if trained and request.options.image_size not in (None, tuple(trained)):
        raise DpolyError(f"The model takes images of {trained[0]}x{trained[1]}. Give that as --image-size.")
    if request.options.id not in (None, "file"):
        raise DpolyError("The only id of an image is its path. Give --id file.")
    if request.like and "image_features" not in request.like.reading and not request.options.image_features:
        raise DpolyError(
            "The model was not trained on a folder of images. Give --image-features, to say how to read them."
        )
    features, size = request.inherited("image_features") or "pixels", request.inherited("image_size")
    if features == "pixels":
        sample = (np.asarray(load_image(file, "RGB")) for file, _ in found[:: -(-len(found) // SAMPLE)])
        features = "rgb" if any(np.ptp(pixels, axis=2).any() for pixels in sample) else "grey"
    resize = bool(request.options.image_size or request.like and request.like.reading.get("resize"))
    height, width = size or load_image(found[0][0], "L").size[::-1]
    if features == "hog" and min(height, width) < 2 * CELL or 3 * height * width > MAX_FEATURES:
        raise DpolyError(
            f"Images of {height}x{width} have no HoG block, or over {MAX_FEATURES // 3:,} pixels. Give an "
            "--image-size such as 64x64."
        )
    rows = partial(_rows, features, (width, height), resize, request.labelled)
    count = rows(found[:1]).X.shape[1]
    reading = {"image_features": features, "image_size": (height, width), "resize": resize, "id": "file"}
    if request.like and count != request.like.width:
        raise DpolyError(
            f"The model takes {request.like.width} features, and these images give {count}. Give --image-size."
        )
    schema = (
        Schema(count, reading={**request.like.reading, "id": "file"})
        if request.like
        else Schema(count, reading=reading)
    )
    step = min(max(PART_BYTES // (4 * count), 1), 256)
    batches = (found[i : i + step] for i in range(0, len(found), step))
    sections = [
        Section.of_one_part(partial(rows, each), len(each), 4 * count * len(each)) for each in batches
    ]
    return Stream(schema, sections)


def _images(sources: list[str]) -> list[tuple[str, str]]:
    """Lists the image files as (URL, path relative to the deepest folder that contains all the sources)."""
    folders = {source for source in sources if not is_image(source)}
    files = [
        url
        for source in sources
        for url in (
            [file.url for file in files_under(source, HIDDEN_AMONG_PHOTOGRAPHS)]
            if source in folders
            else [source]
        )
    ]
    parents = [(source if source in folders else source.rpartition("/")[0]) + "/" for source in sources]
    root = os.path.commonprefix(parents).rpartition("/")[0]
    return [(file, file[len(root) + 1 :]) for file in files if is_image(file)]


def load_image(file: str, mode: str) -> Any:
    with opened(file) as stream:
        return open_image(stream, mode, file)


def _rows(
    features: str, size: tuple[int, int], resize: bool, labelled: bool, found: list[tuple[str, str]]
) -> Rows:
    """Loads the images `found` as one row each, of pixels or HoG features. `size` is (width, height)."""
    rows = []
    for file, _ in found:
        image = load_image(file, "RGB" if features == "rgb" else "L")
        if image.size != size and not resize:
            raise DpolyError(
                f"{file} is {image.height}x{image.width}, and the others are {size[1]}x{size[0]}. Give "
                "--image-size HEIGHTxWIDTH to resize them all."
            )
        image = image.resize(size)
        rows.append(np.ravel(hog(image) if features == "hog" else image))
    values = {"id": np.array([name for _, name in found], object)}
    if labelled:
        values["y"] = np.array([name.partition("/")[0] for _, name in found], object)
    return Rows(np.array(rows), values, lambda row: found[row][0])
