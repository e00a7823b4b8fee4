"""Text cleaning and tokenization, with character offsets into the original text."""
