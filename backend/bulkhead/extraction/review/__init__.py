"""The review page: one HTML file with its style, its script and its documents."""
