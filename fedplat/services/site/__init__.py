"""A client that stays up, and takes those of a hub's jobs that its own file allows."""
