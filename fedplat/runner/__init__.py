"""Wires up one run: its data and model, its clients, its server and its folder."""
