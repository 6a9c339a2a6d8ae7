"""A file of requests in OpenAI's batch format, run against a gateway."""
