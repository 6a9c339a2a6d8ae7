"""The OpenAI and Anthropic APIs."""
