"""One module for each input format. A table is read as Arrow arrays, and any other format as matrices."""
