"""The paper's experiments. Each module has `run(lab)`, which draws its figure and returns its numbers."""
