"""The process that manages one node: its workers, and what their tasks start."""
