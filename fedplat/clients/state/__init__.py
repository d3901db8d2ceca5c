"""Where clients' lasting state is stored."""
