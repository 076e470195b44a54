"""`shmvec.check`: try an env by real steps, to see what it can be trusted with."""
