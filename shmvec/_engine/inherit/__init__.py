"""What an env inherits from the caller: the four rules of docs/workers.md."""
