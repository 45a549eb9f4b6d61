"""A format with its parameters and a shape: all that sizes a buffer or specializes a kernel."""
