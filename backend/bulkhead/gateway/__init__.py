"""The OpenAI and Anthropic routes, and the router. It holds no model, and talks to Triton workers over gRPC.

A request goes: endpoint -> chat, completions or messages -> dispatch -> router -> worker.
"""
