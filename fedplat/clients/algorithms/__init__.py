"""Client algorithms: how a client trains, and what it keeps from task to task."""
