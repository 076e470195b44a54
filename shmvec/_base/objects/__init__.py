"""What shmvec knows of Python objects and code, to send or store them."""
