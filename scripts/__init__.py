"""Benchmarks and tools. Run each from the root of the checkout."""
