"""Grammar code is native, and can crash or run for minutes. So it runs in processes that can be killed and replaced.

In the engine's process: `pool` (the entry), `planner`, `isolation`, `process`. In a helper: `zygote`, `worker`.
"""
