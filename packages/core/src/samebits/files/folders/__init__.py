"""A model's folder, here or on the Hub: which files it has, and its settings."""
