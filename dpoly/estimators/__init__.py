"""scikit-learn estimators: its conventions, over `dpoly.jobs`."""
