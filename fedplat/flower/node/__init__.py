"""The side of a client or an edge that connects to a server."""
