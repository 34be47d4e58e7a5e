"""The statistical model by which the engine sampler chooses the next config to start."""
