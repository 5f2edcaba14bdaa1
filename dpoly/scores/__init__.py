"""Scores of predictions, as small values that add up over pieces of the rows."""
