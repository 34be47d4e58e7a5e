"""The statistical model by which the Bayesian sampler predicts the points that it has not measured."""
