"""What C and its dialects print alike. Identifiers are numbered: no text from a model reaches the source."""
