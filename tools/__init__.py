"""Scripts for those who work on shmvec."""
