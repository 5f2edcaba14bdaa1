"""Running a detector over photographs, with optional pictures and scores against true boxes.

A picture is a copy of a photograph with its detections drawn on it.
"""

import numbers
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError, check_number
from dpoly.files import Location, absolute, check_target, write_file
from dpoly.ingest.segments import cannot_read
from dpoly.jobs.outputs import Batch, Field
from dpoly.monitor.progress import Progress
from dpoly.readers.images import is_image, load_image
from dpoly.readers.locate import HIDDEN_AMONG_PHOTOGRAPHS, File, expand, files_under
from dpoly.vision.detector import Detector
from dpoly.vision.drawing import drawn
from dpoly.vision.matching import Matches
from dpoly.vision.scenes import CORNERS, by_image, read_boxes

COLUMNS = ("image", *CORNERS, "score")
# To find small objects, a photograph may be enlarged by at most this factor. That bounds `min_height` from below.
MAX_ZOOM = 4
# Files with these camera formats' endings also count as photographs. If Pillow cannot read one, the user is then told,
# and the file is not skipped silently.
_FROM_CAMERAS = (".jfif", ".jpe", ".jp2", ".avif", ".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")


@dataclass(frozen=True)
class Photograph:
    """One input image. `name` labels its rows in the output. `source` is an absolute path, URL or Pillow image."""

    name: str
    source: Any

    @property
    def location(self) -> str:
        """The photograph's path or URL. An image in memory gets the made-up path "/NAME"."""
        return self.source if isinstance(self.source, str) else f"/{self.name}"


def find_photographs(sources: Sequence[str], draw: Location | None) -> list[Photograph]:
    """Lists the photographs in these files, folders (at any depth) and globs.

    A photograph's name starts with the path as the user typed it. Images in the output folder `draw` are skipped, so
    that the pictures of an earlier run are not taken for photographs.
    """
    found: dict[str, Photograph] = {}
    for source in sources:
        try:
            matches = expand([source])
        except DpolyError:
            # A source that matches nothing is kept, so that it is later reported as an unreadable photograph.
            matches = [File(absolute(source))]
        for match in matches:
            if draw and absolute(draw) in (match.url, match.url.rpartition("/")[0]):
                raise DpolyError(
                    f"The pictures would be drawn among the photographs in {draw}. Name another folder."
                )
            is_typed = match.url == absolute(source)
            urls = (
                [file.url for file in files_under(match.url, HIDDEN_AMONG_PHOTOGRAPHS)]
                if match.is_folder
                else [match.url]
            )
            for url in (
                url
                for url in urls
                if is_image(url) or url.lower().endswith(_FROM_CAMERAS) or is_typed and not match.is_folder
            ):
                name = source.rstrip("/") + url[len(match.url) :] if is_typed else _as_typed(url, source)
                if not (
                    draw
                    and url.startswith(f"{absolute(draw)}/")
                    and not match.url.startswith(f"{absolute(draw)}/")
                ):
                    found.setdefault(url, Photograph(name, url))
    if not found:
        raise DpolyError(f"There are no photographs in {', '.join(sources)}.")
    return list(found.values())


def _as_typed(url: str, pattern: str) -> str:
    """A glob's match as a relative path if the `pattern` was relative, and otherwise unchanged."""
    return url if "://" in url or pattern.startswith(("/", "~")) else posixpath.relpath(url)


class Detection:
    """One run of a detector over a list of photographs.

    The constructor checks the options, the output paths and the true boxes, before any photograph is read. `summary`
    is complete only after `batches` has been read to its end.
    """

    def __init__(
        self,
        detector: Detector,
        photographs: list[Photograph],
        *,
        threshold: float | None,
        min_height: float | None,
        suppress: bool,
        draw: Location | None,
        boxes: Location | None,
        kind: str | None,
        overwrite: bool,
    ) -> None:
        check_number("The threshold", threshold, numbers.Real, 0, 1, (None,))
        check_number(
            "The least height",
            min_height,
            numbers.Real,
            detector.geometry.box_height / MAX_ZOOM,
            10**5,
            (None,),
        )
        threshold = detector.threshold if threshold is None else threshold
        self._detector = replace(detector, threshold=threshold, suppress=suppress)
        self._photographs, self._min_height, self._overwrite = photographs, min_height, overwrite
        self._pictures: Sequence[Any] = (
            _picture_places(photographs, draw) if draw else [None] * len(photographs)
        )
        if taken := set(self._pictures) & {
            each.source for each in photographs if isinstance(each.source, str)
        }:
            raise DpolyError(f"A picture would replace the photograph {min(taken)}. Draw in another folder.")
        for place in filter(None, self._pictures):
            check_target(place, overwrite)
        self._true = None if boxes is None else _true_boxes(Path(absolute(boxes)), kind, photographs)
        self.summary: dict[str, Any] = {
            "photographs": 0,
            "detections": 0,
            "threshold": self._detector.threshold,
            "unreadable": None,
        }

    def batches(self, backend: Backend, progress: Progress) -> Iterator[Batch]:
        """Yields the output's columns for each readable photograph, and writes the pictures as it goes."""
        files = (File(each.source) for each in self._photographs if isinstance(each.source, str))
        if visible := next((file for file in files if not cannot_read(file)), None):
            backend.require(cannot_read, visible)
        shared, matches, problems = backend.share(self._detector), Matches(self._detector.geometry), {}
        inputs = (
            (shared, each.source, place)
            for each, place in zip(self._photographs, self._pictures, strict=True)
        )
        results = backend.map(partial(detect_photograph, self._min_height), inputs)
        tracked = progress.track("detecting", results, len(self._photographs))
        for result, photograph, place in zip(tracked, self._photographs, self._pictures, strict=True):
            if isinstance(result, str):
                problems[photograph.name] = result
                warnings.warn(f"{result} It is left out.", stacklevel=1)
                continue
            found, picture = result
            if picture:
                write_file(place, picture, self._overwrite)
            if self._true:
                matches.add(found, *(boxes[photograph.name] for boxes in self._true))
            found = found[found[:, 4] >= self._detector.threshold]
            self.summary["photographs"] += 1
            self.summary["detections"] += len(found)
            values = [np.full(len(found), photograph.name), *found[:, :4].round(1).T, found[:, 4]]
            yield [Field(name, column) for name, column in zip(COLUMNS, values, strict=True)]
        if not self.summary["photographs"]:
            raise DpolyError(f"No photograph could be read. {next(iter(problems.values()))}")
        self.summary["unreadable"] = list(problems) or None
        self.summary |= matches.summary(self._detector.threshold) if matches.objects else {}


def detect_photograph(
    min_height: float | None, detector: Detector, source: Any, place: str | None
) -> tuple[Any, bytes | None] | str:
    """Runs on a worker, and returns (all detections, picture), or an error message if the photograph cannot be read.

    The picture is the bytes of an image with the detections above the threshold drawn on it. It is None unless
    `place`, the path to which the picture will be written, is given.
    """
    in_mode = partial(load_image, source) if isinstance(source, str) else source.convert
    try:
        grey, colour = in_mode("L"), in_mode("RGB") if place else None
    except DpolyError as error:
        return str(error)
    found = detector.detections(grey, min_height)
    if not place:
        return found, None
    return found, drawn(colour, found[found[:, 4] >= detector.threshold], not place.lower().endswith(".png"))


def _picture_places(photographs: list[Photograph], folder: Location) -> list[str]:
    """The path in `folder` of each photograph's picture.

    A picture keeps its photograph's path relative to the photographs' common parent folder. The ending ".png" is
    added unless the photograph is a JPEG or PNG file.
    """
    paths = [each.location for each in photographs]
    root = posixpath.commonprefix(paths).rpartition("/")[0]
    places = (absolute(folder) + path[len(root) :] for path in paths)
    return [place + ".png" * (not place.lower().endswith((".jpg", ".jpeg", ".png"))) for place in places]


def _true_boxes(path: Path, kind: str | None, photographs: list[Photograph]) -> list[dict[str, list[Any]]]:
    """Reads the true boxes as two dictionaries by photograph name: the boxes to find, and the boxes to ignore.

    Boxes that belong to none of the `photographs` are skipped.
    """
    if not path.exists():
        raise DpolyError(f"There is no {path}. Check the path.")
    by_stem, unknown = defaultdict(list), []
    for each in photographs:
        by_stem[PurePosixPath(each.location).stem.casefold()].append((each.location, each.name))
    folder = path if path.is_dir() else path.parent

    def find(name: str, where: str) -> str | None:
        """The photograph that an image name in the file of boxes refers to, or None if it is not among those given.

        The name is tried as a path from the boxes' folder, from that folder's people/, and from the working directory.
        Failing that, it is matched to the end of a photograph's path, and then to a file name with any extension.
        """
        own = PurePosixPath(name.casefold())
        candidates = by_stem.get(own.stem) or by_stem.get(own.name, [])
        places = [absolute(each) for each in (folder / name, folder / "people" / name, name)]
        if found := [each for place in places for location, each in candidates if location == place]:
            return found[0]
        if Path(places[0]).is_file():
            return None
        found = [each for location, each in candidates if location.endswith(f"/{name}")] or [
            each for _, each in candidates
        ]
        if found[1:]:
            raise DpolyError(f"{where}: {name!r} may be {found[0]} or {found[1]}. Give its folder too.")
        if not found and not any(Path(place).is_file() for place in places):
            unknown.append(f"{name!r} ({where})")
        return next(iter(found), None)

    people = read_boxes(path, kind, find)
    if all(person.ignored for person in people):
        raise DpolyError(
            f"{path} has no box for any of these photographs. Check the names of its images and objects."
        )
    if unknown:
        warnings.warn(
            f"{len(unknown):,} boxes are of photographs that were not found, such as {unknown[0]}. They are left out.",
            stacklevel=1,
        )
    return [by_image(person for person in people if person.ignored == ignored) for ignored in (False, True)]
