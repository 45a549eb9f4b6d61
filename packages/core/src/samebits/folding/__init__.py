"""A folded weight: its tiles, and how they are made on the host (the rules named fold)."""
