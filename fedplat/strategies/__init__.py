"""The server-side parts of a strategy."""
