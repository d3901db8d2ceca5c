"""What is a client's own: its local layers, its personal model, and the phases that train them."""
