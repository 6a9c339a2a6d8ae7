"""Images: the vision tower, and the way of its output into the decoder."""
