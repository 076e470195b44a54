"""Atari: the game on ALE, and `make_atari`. ale-py and OpenCV are imported only once needed."""
