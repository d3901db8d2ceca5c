"""Trains an unmodified module for many clients at once."""
