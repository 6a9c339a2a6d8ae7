"""Reading an OpenAI chat body."""
