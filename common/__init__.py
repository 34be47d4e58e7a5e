"""The types and helpers that coordinator and agent both use."""
