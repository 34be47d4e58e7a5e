"""Starting, probing and checking the models of a Triton."""
