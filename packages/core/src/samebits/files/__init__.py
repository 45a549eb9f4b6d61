"""Checkpoint files. Import the public names from `samebits`."""
