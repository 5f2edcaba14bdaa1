"""The fork server imports this module, and with it what every worker of a local cluster needs."""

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
# These objects live to the end. Visiting them would slow each worker's collections, and copy their pages.
gc.freeze()
gc.enable()
