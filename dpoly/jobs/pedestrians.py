"""Building a detector's training and test stores from photographs, as in the GECO paper's pedestrian experiment.

The positive rows are HoG features of patches around labelled people. The negative rows are the background windows
that a linear classifier scores highest, and so most easily mistakes for people.
"""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError, require
from dpoly.files import Location, absolute
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema
from dpoly.monitor.progress import Progress
from dpoly.sources.source import Source
from dpoly.store.drafts import Draft, check_store_target, create_store, create_stores, scratch_store
from dpoly.store.opening import open_store
from dpoly.store.rounded import round_features
from dpoly.store.zarr_arrays import InZarr, require_visible
from dpoly.vision import patches
from dpoly.vision.detector import Detector
from dpoly.vision.geometry import Geometry
from dpoly.vision.mining import mistakes, numbered_windows, window_count
from dpoly.vision.patches import Window
from dpoly.vision.pyramid import SCALE_STEP
from dpoly.vision.scenes import Scenes, by_image, read_scenes

SPLITS = ("train", "test")
# The linear classifier that chooses the negatives is trained on at most this many rows.
MINER_EXAMPLES = 20_000


@dataclass(frozen=True)
class Recipe:
    """How the two stores are made. `examples` is their total number of rows, before any mining by a network.

    `rounds` is the number of times that a network is trained and its false alarms are added as negatives, after the
    linear classifier has chosen the first negatives. If it is above 0, patches keep the gradients across their edges,
    as a detector's windows do. With `rounded`, the features are stored as int8.
    """

    examples: int
    seed: int
    geometry: Geometry = Geometry()
    mirror: bool = True
    rounds: int = 0
    rounded: bool = False

    @property
    def schema(self) -> Schema:
        return Schema(
            self.geometry.features, reading={"window": self.geometry.to_json(), "mined": self.rounds > 0}
        )


def read_splits(
    folder: Location, out: Location, overwrite: bool, kind: str | None = None
) -> dict[str, Scenes]:
    """Reads the training and test scenes, and checks the outputs, so that mistakes show before a cluster starts."""
    require("PIL.Image", "images")
    for split in SPLITS:
        check_store_target(f"{out}/{split}.zarr", overwrite)
    return {split: read_scenes(Path(absolute(folder), split), kind) for split in SPLITS}


def geometry_for(scenes: Scenes, window: tuple[int, int] | None) -> Geometry:
    """The paper's geometry, or for a given `window` size, one whose box has the training boxes' median aspect ratio.

    Its `min_height` is one pyramid step below the 5th percentile of the training boxes' heights.
    """
    boxes = np.array([person.box for person in scenes.people])
    aspect = float(np.median((boxes[:, 2] - boxes[:, 0]) / (boxes[:, 3] - boxes[:, 1])))
    if window is None and aspect * Geometry().box_height > Geometry().width:
        warnings.warn(
            f"The boxes are {aspect:.2g} times as wide as high, which the window cannot hold. Give --window.",
            stacklevel=1,
        )
    least = float(np.quantile(boxes[:, 3] - boxes[:, 1], 0.05)) / SCALE_STEP
    return replace(Geometry.around(*window, aspect) if window else Geometry(), min_height=least)


def build(
    backend: Backend,
    scenes: dict[str, Scenes],
    out: Location,
    recipe: Recipe,
    overwrite: bool,
    progress: Progress,
) -> dict[str, Any]:
    """Writes OUT/train.zarr and OUT/test.zarr, and returns a summary. The test scenes never affect train.zarr."""
    backend.require(_visibility_problem, scenes["train"].backgrounds[0])
    if (count := len(by_image(scenes["train"].people))) < FOLDS:
        warnings.warn(
            f"The training boxes are in only {count} photographs. Validation holds out whole photographs, so a fit may "
            "choose its alpha badly. Add photographs, or cut these into several.",
            stacklevel=1,
        )
    rows, grids = {"train": recipe.examples - recipe.examples // 2, "test": recipe.examples // 2}, {}
    for split in SPLITS:
        inputs = ((path, recipe.geometry) for path in scenes[split].backgrounds)
        grids[split] = list(backend.map(patches.sliding_grid, inputs))
        if (windows := sum(map(window_count, grids[split]))) < rows[split] // 2:
            raise DpolyError(
                f"The {split} backgrounds hold {windows:,} windows, and {rows[split] // 2:,} negatives are wanted. "
                "Lower --examples, or add backgrounds."
            )

    miner_rng, *rngs = np.random.default_rng(recipe.seed).spawn(3)
    writer = _Writer(backend, recipe, progress)
    weights, intercept = writer.linear_miner(
        scenes["train"], grids["train"], out, min(MINER_EXAMPLES, rows["train"]), miner_rng
    )
    summary: dict[str, Any] = {"features": recipe.geometry.features}
    with create_stores([f"{out}/{split}.zarr" for split in SPLITS], overwrite) as drafts:
        for split, draft, rng in zip(SPLITS, drafts, rngs, strict=True):
            backgrounds, count = scenes[split].backgrounds, rows[split] // 2
            scans = backend.map(patches.scan, ((path, weights, recipe.geometry) for path in backgrounds))
            scores = np.concatenate(
                list(progress.track(f"scanning {split} backgrounds", scans, len(backgrounds)))
            )
            hardest = np.sort(np.argsort(-scores, kind="stable")[:count])
            negatives = numbered_windows(backgrounds, grids[split], hardest)
            writer.write(draft, scenes[split], rows[split] - count, negatives, rng, split)
            mined = [writer.mine(draft, scenes[split]) for _ in range(recipe.rounds * (split == "train"))]
            if recipe.rounded:
                round_features(draft)
            summary[split] = {
                "store": f"{out}/{split}.zarr",
                "rows": rows[split] + sum(mined),
                "windows": len(scores),
                "false_alarms": int((scores + intercept > 0).sum()),
                **({"mined_rows": mined} if mined else {}),
            }
    return summary


@dataclass(frozen=True)
class _Writer:
    """The steps of `build` that cut patches on the workers and write them to a store."""

    backend: Backend
    recipe: Recipe
    progress: Progress

    def write(
        self,
        draft: Draft,
        scenes: Scenes,
        count: int,
        negatives: list[Window],
        rng: np.random.Generator,
        name: str,
    ) -> None:
        """Writes `count` patches of people and then the `negatives`. Each row's group is its photograph's number."""
        recipe, photograph = self.recipe, {path: i for i, path in enumerate(scenes.images)}
        windows = (
            patches.person_windows(scenes.people, count, rng, recipe.geometry, recipe.mirror) + negatives
        )
        draft.schema = recipe.schema
        draft.write("y", (np.arange(len(windows)) < count).astype(np.int8))
        draft.write("group", np.array([photograph[window.image] for window in windows], np.int32))
        X = draft.array("X", (len(windows), recipe.geometry.features), np.float32)
        require_visible(X, self.backend, draft.url)
        starts = range(0, len(windows), X.chunks[0])
        chunks = self.backend.map(
            partial(write_patches, X, recipe), ((i, windows[i : i + X.chunks[0]]) for i in starts)
        )
        for _ in self.progress.track(f"cutting {name} patches", chunks, len(starts)):
            pass

    def linear_miner(
        self, scenes: Scenes, grids: list[Any], out: Location, rows: int, rng: np.random.Generator
    ) -> tuple[Floats, float]:
        """Fits a logistic regression of people against random background windows. Returns (weights, intercept)."""
        random = np.sort(rng.choice(sum(map(window_count, grids)), rows // 2, replace=False))
        with scratch_store(f"{out}/random.zarr") as location:
            with create_store(location) as draft:
                self.write(
                    draft,
                    scenes,
                    rows - rows // 2,
                    numbered_windows(scenes.backgrounds, grids, random),
                    rng,
                    "random",
                )
            self.progress.status("fitting the linear classifier")
            settings = Settings(n_neurons=0, alpha=0.02, dtype="float32")
            function = fit(
                self.backend, open_store(location).source(), settings, name="linear miner"
            ).model.function
        weights = function.network.layer[0]
        return weights, float(function.network.intercept[0] - weights @ function.center)

    def mine(self, draft: Draft, scenes: Scenes) -> int:
        """Trains a network on the unfinished store, appends its false alarms as negatives, and returns their number."""
        arrays: dict[str, Any] = {name: draft.reopen(name) for name in ("X", "y", "group")}
        X, y, group = (InZarr(array, draft.url, complete=True) for array in arrays.values())
        self.progress.status("fitting a network to mine with")
        source, settings = Source(draft.schema, X, y, None, group), Settings(seed=self.recipe.seed)
        detector = self.backend.share(Detector.of(fit(self.backend, source, settings, name="miner").model))
        people, ignored, images = by_image(scenes.people), by_image(scenes.ignored), scenes.images
        results = self.backend.map(
            mistakes, ((detector, path, people[path], ignored[path]) for path in images)
        )
        groups, waiting = [], []
        for number, found in enumerate(self.progress.track("mining", results, len(images))):
            groups += [number] * len(found)
            waiting.append(found)
            if sum(map(len, waiting)) >= 4 * X.chunk_rows or number + 1 == len(images):
                arrays["X"].append(np.vstack(waiting))
                waiting = []
        arrays["y"].append(np.zeros(len(groups), np.int8))
        arrays["group"].append(np.array(groups, np.int32))
        return len(groups)


def write_patches(X: Any, recipe: Recipe, start: int, windows: list[Window]) -> None:
    """Runs on a worker, and writes the windows' features to the zarr array X from the row `start`."""
    X[start : start + len(windows)] = patches.features(windows, recipe.geometry, in_context=recipe.rounds > 0)


def _visibility_problem(image: Path) -> str | None:
    """Runs on a worker, and returns an error message if the worker cannot see the image, or else None."""
    return (
        None if image.is_file() else f"cannot see {image}. Put the scenes on a disk that all workers share."
    )
