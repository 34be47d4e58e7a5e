"""Turns options and model files into a plan of what can be measured."""
