"""gpt-oss's Harmony format."""
