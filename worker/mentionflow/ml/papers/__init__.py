"""Inference for the optional methods of docs/methods.md. It is imported only when a model uses one of them."""
