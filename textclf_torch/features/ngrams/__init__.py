"""Word and character n-grams, word pairs, first words and patterns."""
