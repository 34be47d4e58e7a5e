"""Request logs: reading them, and choosing what to replay."""
