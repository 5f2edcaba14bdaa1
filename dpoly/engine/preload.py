"""Imports the libraries that every worker of a local cluster needs.

The fork server imports this module once, so the workers that are forked from it start with the libraries
loaded.
"""

import gc
import importlib

gc.disable()
for name in (
    "distributed",
    "pandas",
    "dpoly.engine.tasks",
    "dpoly.store.opening",
    "dpoly.engine.sample",
    "dpoly.geco.loop",
):
    importlib.import_module(name)
# The imported objects live until the process ends, so they are hidden from the garbage collector. Scanning
# them would slow each worker's collections, and force copies of memory pages that the forked workers share.
gc.freeze()
gc.enable()
