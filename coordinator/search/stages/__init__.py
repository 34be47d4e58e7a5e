"""The stages of a sweep, each of which asks for one kind of measurement."""
