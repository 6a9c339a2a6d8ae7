"""A file of requests in OpenAI's batch format, run against a gateway. `extraction` uses its client and journal."""

DEFAULT_URL = "http://127.0.0.1:9000"
KEY_VARIABLE = "BULKHEAD_API_KEY"
