"""Vanishing Component Analysis (VCA), which finds the polynomials that are zero on a set of points.

`degrees` has the algorithm, and `kernels` the functions that it maps over blocks of rows. A *generator* is a
polynomial that vanishes on the points. The *candidates* of a degree are the products of the non-vanishing
polynomials of degree 1 with those of the previous degree.
"""
