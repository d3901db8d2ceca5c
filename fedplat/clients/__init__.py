"""Local training, and the devices that do it."""
