"""Reads a suite's folder, and compares its variants."""
