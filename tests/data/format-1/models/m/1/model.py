# Never run: the agents that measured it were simulated.
