"""From files and overrides to a checked experiment. Nothing here imports torch."""
