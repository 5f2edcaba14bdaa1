"""The readers of input files, with one module for each format.

A reader of tables returns Arrow arrays (see `table`). A reader of any other format, such as libsvm or .npy,
returns matrices (see `stream`).
"""
