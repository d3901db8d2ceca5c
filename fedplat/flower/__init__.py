"""Real servers and clients under Flower, and Flower's own apps on the simulated fleet."""

import os

# Flower reads these as it is imported. Left unset, it would report to its makers and fetch packages.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")
