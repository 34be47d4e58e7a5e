"""NVIDIA Triton as an engine."""
