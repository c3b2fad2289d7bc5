"""What a running job writes and reads: step log, metrics, gradient dumps and the stop file."""
