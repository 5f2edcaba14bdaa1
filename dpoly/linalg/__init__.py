"""Linear algebra and optimisation on the driver, as pure functions."""
