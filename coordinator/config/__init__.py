"""Turns flags and YAML into checked options."""
