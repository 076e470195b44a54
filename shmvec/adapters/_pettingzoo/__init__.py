"""PettingZoo games as a worker sees them, and their rows. None of it imports PettingZoo."""
