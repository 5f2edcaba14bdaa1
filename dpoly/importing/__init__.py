"""From users' files to a store: readers make a stream of rows, and `write` stores it."""
