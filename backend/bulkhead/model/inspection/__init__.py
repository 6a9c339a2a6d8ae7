"""Whether and how a model can be served, found by running its code without its weights.

A config goes: support -> skeleton -> trace -> dry_run.
"""
