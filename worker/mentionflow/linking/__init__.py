"""Entity linking against a user catalog, and online learning from corrections. See docs/catalog.md."""
