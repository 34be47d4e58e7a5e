"""Chooses what each report shows and in which order, as a `Document` or as the rows of a CSV table."""
