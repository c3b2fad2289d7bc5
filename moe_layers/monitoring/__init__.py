"""What a running job writes and reads: metrics, gradient dumps, routes and the stop file."""
