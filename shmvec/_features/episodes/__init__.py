"""The book-keeping of `FiniteEpisodes`: datasets, passes over them, and their saved state."""
