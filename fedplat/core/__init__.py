"""Records, protocols, flat weights, seeding and errors: what every other package shares."""
