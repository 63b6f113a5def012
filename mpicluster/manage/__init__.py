"""Creating, finding, stopping and cleaning up clusters."""
