"""Running a trial: loading a variant, warming it up, deciding how long to run, and collecting its outputs."""
