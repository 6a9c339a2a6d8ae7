"""What all routes share: keys, limits, error bodies, the log and the metrics."""
