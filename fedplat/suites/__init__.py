"""Suites: many runs of one experiment, planned, spread over processes or a cluster, and compared."""
