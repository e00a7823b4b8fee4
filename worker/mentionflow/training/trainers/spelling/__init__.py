"""Training of the spelling corrector (lexical normalization)."""
