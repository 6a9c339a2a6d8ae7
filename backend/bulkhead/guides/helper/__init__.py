"""What runs inside a guide helper's process, and the messages that it exchanges with the pool."""
