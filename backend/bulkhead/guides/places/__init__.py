"""Where in its structure an answer is, in every notation. The grammar engines cannot tell that."""
