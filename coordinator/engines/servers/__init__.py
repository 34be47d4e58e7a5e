"""Engines that are a program with flags, and serve OpenAI's API."""
