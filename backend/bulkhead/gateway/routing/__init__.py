"""The workers, their health, and which of them gets a request."""
