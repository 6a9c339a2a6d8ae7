"""The subcommands of `bulkhead`. Each has `add_arguments` and `run`, and imports what is heavy only in `run`."""
