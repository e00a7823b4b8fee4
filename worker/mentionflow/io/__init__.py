"""Input and output: file readers, platform formats, record decoding and output files."""
