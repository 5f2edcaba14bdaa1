"""A distributed trainer for polynomial networks.

The package exports these names:

- `GECOClassifier` and `GECORegressor`, the scikit-learn estimators of polynomial networks;
- `VCA` and `VCAClassifier`, the estimators of Vanishing Component Analysis;
- `load`, which reads a model file as a fitted estimator;
- `detect`, which finds objects in photographs;
- `from_sigmoid`, which approximates a sigmoid network by a polynomial network;
- `DpolyError`, the `ValueError` that wrong input or parameters raise.
"""

import importlib

__version__ = "0.3.0"

# The module that defines each public name. A name is imported on first use, so that workers and `dpoly
# --help` do not spend time importing scikit-learn.
_HOMES = {
    "DpolyError": "dpoly.errors",
    "GECOClassifier": "dpoly.estimators.geco",
    "GECORegressor": "dpoly.estimators.geco",
    "VCA": "dpoly.estimators.vca",
    "VCAClassifier": "dpoly.estimators.vca",
    "detect": "dpoly.estimators.detection",
    "from_sigmoid": "dpoly.export.sigmoid",
    "load": "dpoly.estimators.loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'dpoly' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
