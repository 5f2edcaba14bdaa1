"""The scikit-learn estimators, which adapt the functions of `dpoly.jobs` to scikit-learn's conventions."""
