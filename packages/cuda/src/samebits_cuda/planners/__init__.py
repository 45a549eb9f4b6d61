"""For each operation, the function that turns a request into launches."""
