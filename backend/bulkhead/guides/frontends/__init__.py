"""From each kind of guide to a grammar."""
