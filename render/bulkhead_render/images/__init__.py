"""From the images of a request to their tokens in the prompt: sources -> decoding -> processor, under `reader`."""
