"""Users' own Flower apps on the simulated fleet."""
