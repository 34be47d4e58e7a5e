"""The words that coordinator and agent both use."""
