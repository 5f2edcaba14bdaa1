"""GECO: grow a polynomial network greedily, through map-reductions over rows.

The paper's loop is `solvers/greedy.py`. `plan.py` lays out the stages of a fit, and `loop.py` runs them.
"""
