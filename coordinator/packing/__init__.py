"""Which models should share a GPU: their timings alone, the prediction of a group, and the cheapest plan. Pure."""
