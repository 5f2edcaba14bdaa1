"""Linear algebra, optimisation and time-series forecasts on small arrays, as pure functions that read no data."""
