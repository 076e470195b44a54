"""Worker processes on this machine, joined by shared memory and semaphores."""
