"""One episode for each sample of a dataset: `FiniteEpisodes` and `evaluate`."""
