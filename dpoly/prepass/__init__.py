"""The passes over the data that come before a fit, which decide how its targets and features are encoded."""
