"""What noxfile.py needs beyond pip."""
