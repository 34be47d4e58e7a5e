"""Our own load generator: worker processes that speak Triton's gRPC, Triton's HTTP or OpenAI's API."""
