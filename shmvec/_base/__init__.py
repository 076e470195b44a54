"""What every layer speaks. It knows nothing of processes or of any feature."""
