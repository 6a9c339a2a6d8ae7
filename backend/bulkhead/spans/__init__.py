"""Finding the place in a request that each value of its answer came from."""
