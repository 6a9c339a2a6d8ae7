"""What sets model families apart: their profiles, and the guides for their tool calls."""
