"""Import a CSV file of 3 GB, beside pyarrow only reading it. The file is written under SCRATCH, and removed."""

import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd
from harness.measuring import scratch_argument, timed
from harness.running import command_with_peak


@click.command(help=__doc__)
@scratch_argument
def main(scratch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((100_000, 100)).round(6)).add_prefix("c")
    header, body = frame.assign(y=rng.integers(0, 2, 100_000)).to_csv(index=False).encode().split(b"\n", 1)
    with (file := Path(scratch, "table.csv")).open("wb") as stream:
        stream.writelines([header + b"\n", *[body] * -(-3 * 10**9 // len(body))])
    read = [sys.executable, "-c", "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])", file]
    runs = []
    for _ in range(3):
        _, arrow = timed(subprocess.run, read, check=True)
        (_, peak), ours = timed(
            command_with_peak, "import", file, f"{scratch}/s", "--target", "y", "--overwrite"
        )
        runs.append((arrow, ours, peak / 1e9))
    arrow, ours, peak = np.median(runs, axis=0)
    print(f"pyarrow {arrow:.1f} s, dpoly {ours:.1f} s ({ours / arrow:.2f} times) in {peak:.2f} GB")


if __name__ == "__main__":
    main()
