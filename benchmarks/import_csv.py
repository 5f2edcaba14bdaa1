"""Import a 3 GB CSV file, beside pyarrow only reading it. Linux only.

python benchmarks/import_csv.py SCRATCH
"""

import subprocess
import sys
import tempfile
import time

import data
import numpy as np
import pandas as pd


def main(scratch):
    rng = np.random.default_rng(0)
    frame = (
        pd.DataFrame(rng.standard_normal((100_000, 100)).round(6))
        .add_prefix("c")
        .assign(y=rng.integers(0, 2, 100_000))
    )
    header, body = frame.to_csv(index=False).encode().split(b"\n", 1)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with open(file := f"{folder}/t.csv", "wb") as stream:  # noqa: PTH123
            stream.writelines([header + b"\n", *[body] * -(-3 * 10**9 // len(body))])
        runs = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", f"import pyarrow.csv; pyarrow.csv.read_csv({file!r})"], check=True
            )
            middle = time.perf_counter()
            _, peak = data.measured("import", file, f"{folder}/s", "--target", "y", "--overwrite")
            runs.append((middle - start, time.perf_counter() - middle, peak / 1e9))
    arrow, ours, peak = np.median(runs, axis=0)
    print(f"pyarrow {arrow:.1f} s, dpoly {ours:.1f} s ({ours / arrow:.2f} times) in {peak:.2f} GB")


if __name__ == "__main__":
    main(sys.argv[1])
