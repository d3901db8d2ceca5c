"""One run's training, spread over worker processes on any number of machines."""
