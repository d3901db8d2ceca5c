"""The simulators that fedplat is timed against. Each has `run(workload)`, which gives a `Timed`."""
