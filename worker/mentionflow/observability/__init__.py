"""Metrics, consumer lag and logging."""
