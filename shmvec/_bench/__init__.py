"""The `shmvec` command, and the measuring code that it shares with the benchmark suite."""
