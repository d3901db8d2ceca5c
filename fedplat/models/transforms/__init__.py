"""Transforms change the shape of the model in the course of a run."""
