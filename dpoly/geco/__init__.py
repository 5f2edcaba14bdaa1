"""GECO: grow a polynomial network greedily, through map-reductions over rows.

Start at `solve.py`. The loop of the paper is in `greedy.py`.
"""
