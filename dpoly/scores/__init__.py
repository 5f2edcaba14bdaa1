"""Scores of predictions, held as small summaries that `+` combines across blocks of rows."""
