"""Vanishing Component Analysis. `degrees` has the algorithm, and `kernels` its map-reductions."""
