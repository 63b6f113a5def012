"""Text, cards and the progress line, all made from a snapshot."""
