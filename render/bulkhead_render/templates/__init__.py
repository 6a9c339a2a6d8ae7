"""Chat templates, and the sandbox for those that requests bring."""
