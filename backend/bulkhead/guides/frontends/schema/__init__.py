"""From a JSON Schema to a grammar, and the final check against the schema as it was sent."""
