"""What shmvec knows of a single env, in whichever process it is."""
