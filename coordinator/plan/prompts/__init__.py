"""Reads the requests for a language model from prompts files, conversations and request logs."""
