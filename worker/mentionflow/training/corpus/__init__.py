"""Readers for corpora, word lists and spelling pairs, and the document type that they return."""
