"""The one path from data to a model and its predictions, under the CLI and the estimators."""
