"""Fitted models as immutable values, and their file format."""
