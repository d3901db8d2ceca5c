"""The round loop, and what it stores."""
