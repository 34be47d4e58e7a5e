"""Flags and YAML in, checked options out."""
