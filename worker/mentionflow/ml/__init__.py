"""Models and inference: the model directory, features, taggers and decoding."""
