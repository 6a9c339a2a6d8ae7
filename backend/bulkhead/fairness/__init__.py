"""Tenants, and the queues and rules by which they share a resource."""
