"""`evaluate` and its log."""
