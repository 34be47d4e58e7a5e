"""Writes the export tree: reports, tables, and the files that serve the winner."""
