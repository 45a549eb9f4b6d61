"""What `inspect_checkpoint` measures and shows."""
