"""One file for each solver. Each has a `step`, which adds units to a network and refits it."""
