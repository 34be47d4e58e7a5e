"""From options and model files to what can be measured."""
