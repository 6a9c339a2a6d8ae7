"""Starting the local Triton server from the `local` extra."""
