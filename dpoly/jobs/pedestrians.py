"""The paper's data set: people against the backgrounds that a linear classifier takes for people."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dpoly.data.drafts import Draft, check_store_target, create_store, scratch_store
from dpoly.data.rounded import round_features
from dpoly.data.store import open_store
from dpoly.data.zarr_arrays import require_visible
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError, require
from dpoly.files import Location, absolute
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema
from dpoly.monitor.progress import Progress
from dpoly.vision import patches
from dpoly.vision.mining import numbered_windows, window_count
from dpoly.vision.patches import FEATURES, Window
from dpoly.vision.scenes import Scenes, read_scenes

SPLITS = ("train", "test")
MINER_EXAMPLES = 20_000


def read_splits(folder: Location, out: Location, overwrite: bool) -> dict[str, Scenes]:
    """The scenes of both splits. Refuses what it can before a cluster is started."""
    require("skimage.feature", "images")
    for split in SPLITS:
        check_store_target(f"{out}/{split}.zarr", overwrite)
    return {split: read_scenes(Path(absolute(folder), split)) for split in SPLITS}


def build(
    backend: Backend,
    scenes: dict[str, Scenes],
    out: Location,
    examples: int,
    seed: int,
    overwrite: bool,
    progress: Progress,
    rounded: bool = False,
) -> dict[str, Any]:
    """Write OUT/train.zarr and OUT/test.zarr. Nothing in the first depends on the test scenes.

    With `rounded`, their features are stored as bytes.
    """
    backend.require(_complaint, scenes["train"].backgrounds[0])
    rows = {"train": examples - examples // 2, "test": examples // 2}
    grids = {}
    for split in SPLITS:
        grids[split] = list(
            backend.map(patches.sliding_grid, ((path,) for path in scenes[split].backgrounds))
        )
        if (windows := sum(map(window_count, grids[split]))) < rows[split] // 2:
            raise DpolyError(
                f"The {split} backgrounds hold {windows:,} windows, and {rows[split] // 2:,} negatives are wanted. "
                "Lower --examples, or add backgrounds."
            )

    miner_rng, *rngs = np.random.default_rng(seed).spawn(3)
    weights, intercept = _miner(
        backend, scenes["train"], grids["train"], out, min(MINER_EXAMPLES, rows["train"]), miner_rng, progress
    )
    summary: dict[str, Any] = {"features": FEATURES}
    with (
        create_store(f"{out}/train.zarr", overwrite) as train,
        create_store(f"{out}/test.zarr", overwrite) as test,
    ):
        for split, draft, rng in zip(SPLITS, (train, test), rngs, strict=True):
            backgrounds, count = scenes[split].backgrounds, rows[split] // 2
            scans = backend.map(patches.scan, ((path, weights) for path in backgrounds))
            scores = np.concatenate(
                list(progress.track(f"scanning {split} backgrounds", scans, len(backgrounds)))
            )
            hardest = np.sort(np.argsort(-scores, kind="stable")[:count])
            people = patches.person_windows(scenes[split].people, rows[split] - count, rng)
            _write(
                backend,
                draft,
                scenes[split],
                people,
                numbered_windows(backgrounds, grids[split], hardest),
                split,
                progress,
            )
            if rounded:
                round_features(draft)
            fooled = int((scores + intercept > 0).sum())
            summary[split] = {
                "store": f"{out}/{split}.zarr",
                "rows": rows[split],
                "windows": len(scores),
                "false_alarms": fooled,
            }
    return summary


def _miner(
    backend: Backend,
    scenes: Scenes,
    grids: list[Any],
    out: Location,
    rows: int,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[Floats, float]:
    """A logistic regression of people against random windows: its weights and intercept."""
    random = np.sort(rng.choice(sum(map(window_count, grids)), rows // 2, replace=False))
    people = patches.person_windows(scenes.people, rows - rows // 2, rng)
    with scratch_store(f"{out}/random.zarr") as location:
        with create_store(location) as draft:
            _write(
                backend,
                draft,
                scenes,
                people,
                numbered_windows(scenes.backgrounds, grids, random),
                "random",
                progress,
            )
        progress.status("fitting the linear classifier")
        function = fit(
            backend, open_store(location).source(), Settings(n_neurons=0, alpha=0.02, dtype="float32")
        ).model.function
    weights = function.network.layer[0]
    return weights, float(function.network.intercept[0] - weights @ function.center)


def _write(
    backend: Backend,
    draft: Draft,
    scenes: Scenes,
    people: list[Window],
    negatives: list[Window],
    name: str,
    progress: Progress,
) -> None:
    windows, photograph = people + negatives, {path: i for i, path in enumerate(scenes.images)}
    draft.schema = Schema(FEATURES)
    draft.write("y", (np.arange(len(windows)) < len(people)).astype(np.int8))
    draft.write("group", np.array([photograph[window.image] for window in windows], np.int32))
    X = draft.array("X", (len(windows), FEATURES), np.float32)
    require_visible(X, backend, draft.url)
    starts = range(0, len(windows), X.chunks[0])
    chunks = backend.map(partial(write_patches, X), ((i, windows[i : i + X.chunks[0]]) for i in starts))
    for _ in progress.track(f"cutting {name} patches", chunks, len(starts)):
        pass


def write_patches(X: Any, start: int, windows: list[Window]) -> None:
    X[start : start + len(windows)] = patches.features(windows)


def _complaint(image: Path) -> str | None:
    return (
        None if image.is_file() else f"cannot see {image}. Put the scenes on a disk that all workers share."
    )
