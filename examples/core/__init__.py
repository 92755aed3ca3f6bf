"""What the four training scripts share. README.md has a map of the modules."""
