"""Structured LLM output on Triton Inference Server."""
