"""One module for each of a user's jobs. The command line and the estimators share them."""
