"""Pure functions from the results so far to the next points."""
