"""Metrics, alignment of predictions with gold labels, and cross-validation."""
