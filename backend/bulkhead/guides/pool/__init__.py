"""The engine's side of the guide helpers.

Grammar code is native, and can crash or run for minutes. So it runs in processes that can be killed and replaced.
"""
