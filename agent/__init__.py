"""One measuring host."""
