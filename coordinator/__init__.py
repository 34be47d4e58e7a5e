"""One sweep, from the command line to the reports."""
