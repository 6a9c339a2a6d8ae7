"""The batched executor. It knows nothing of Triton.

A request goes: engine -> admission -> requests and masks -> scheduler and kv_cache -> step -> commit -> generation.
"""
