"""Writing, so that no file is lost."""
