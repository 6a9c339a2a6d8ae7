"""From the text that the model wrote to the text that the client gets."""
