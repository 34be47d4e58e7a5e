"""The samplers, each of which chooses the points of a search in its own way."""
