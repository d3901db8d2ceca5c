"""Narrow copies of a user's module, for HeteroFL and FedRolex. `narrow.py` is the way in."""
