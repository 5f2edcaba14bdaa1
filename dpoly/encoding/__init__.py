"""From a user's raw columns to a model's features."""
