"""Reads the checkpoints of Triton Model Analyzer."""
