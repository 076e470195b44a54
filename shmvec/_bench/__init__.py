"""The `shmvec` command, and the measuring code that it shares with the benchmark suite.

`cli.py` chooses one of `commands/`. `target.py` finds the env that one names. The rest measures.
"""
