"""The host itself: its slots, GPUs and processes, the file store and the embedded runtime."""
