"""The append-only record of everything measured."""
