"""Engines run local training: one client at a time, or many at once."""
