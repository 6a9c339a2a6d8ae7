"""One description of a language, which is written out for either grammar engine."""
