"""Triton's own ports under `bulkhead serve`.

Triton listens on private sockets, and these pass its clients' calls on. They add what Triton lacks: API keys that name
a tenant, a guard against web pages, and an end to the requests of a client that has left.
"""
