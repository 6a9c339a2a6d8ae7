"""xgrammar and llguidance behind one matcher interface, and the grammar text that each reads."""
