"""What is done with data before a run, and with a model or its timings after one."""
