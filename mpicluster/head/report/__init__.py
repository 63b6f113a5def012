"""What the head shows: its report, its notices and its web pages."""
