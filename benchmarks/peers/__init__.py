"""The simulators that fedplat is timed against. Each has `run(job)`, which gives a `Timed`."""
