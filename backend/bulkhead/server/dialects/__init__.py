"""Each dialect of tensors: how a request is read, and how its responses are written."""
