"""What both ends share: the ring, the messages, and how values are encoded."""
