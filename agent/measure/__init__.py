"""Running a trial: starting a variant, warming it up, deciding how long to run, and collecting its outputs."""
