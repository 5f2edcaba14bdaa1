"""Presents a data set, in memory or in storage, as ranges of rows, and turns those into blocks for training."""
