"""For each operation, a function from a request to its launches."""
