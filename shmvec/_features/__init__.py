"""What is built on vector envs. No feature imports another."""
