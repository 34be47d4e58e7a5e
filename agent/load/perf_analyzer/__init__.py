"""perf_analyzer as a load generator. Nothing outside this package knows of its windows."""
