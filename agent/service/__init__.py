"""What a coordinator sees of an agent: its calls, its lease and its advert."""
