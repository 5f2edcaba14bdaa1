"""Fitted models as immutable values, their explanations, and their file format.

A `Model` predicts in three stages, and the modules of this package name them as follows:

- *Values* are a row's columns as numbers, laid out by a `Schema`. A category is its integer code.
- *Features* are what an `Encoding` makes of the values, such as one-hot vectors or the weights of a curve's knots.
- The *function* (`Polynomial`, `Deep` or `Vanishing`) maps the features to the *raw prediction*, which is the
  prediction before the loss's inverse link. A polynomial depends on the features only through its *projections*, the
  products of the centred features with the rows of its weight matrix `layer`.

An *input* is one number or one categorical column, so a date column has several inputs. The *levels* of an input are
its categories or its curve's knots, and a last level for a missing value, which the code calls a `gap`.
"""
