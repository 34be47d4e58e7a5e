"""All of planning that knows a model repository, a config.pbtxt or tensors."""
