"""Spelling correction: generate candidates, rank them, then choose one in context. See docs/models.md."""
