"""What the head keeps about tasks: their needs, their attempts and their ends."""
