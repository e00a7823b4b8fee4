"""Language support: the model registry, code-switching, and per-language constants as data files."""
