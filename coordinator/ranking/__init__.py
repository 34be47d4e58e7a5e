"""Turns readings into estimates, proofs and a verdict. Sweeps and reports both rank with this."""
