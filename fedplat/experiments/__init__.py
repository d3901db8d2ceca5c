"""Experiment files, presets and suites, and running them."""
