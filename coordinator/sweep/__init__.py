"""The running sweep: where search, fleet and checkpoint meet."""
