"""A server that stays up, and runs a queue of jobs on its sites."""
