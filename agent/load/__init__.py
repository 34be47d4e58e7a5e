"""Putting a load on a server, through perf_analyzer or our own client, and reading what it did."""
