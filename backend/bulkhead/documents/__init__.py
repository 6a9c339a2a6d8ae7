"""From a file to its text. The readers run in a helper process, and need the extra `documents`."""
