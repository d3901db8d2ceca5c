"""What a server, its edges and its clients say to each other."""
