"""Optional features, tagsets and engines from published papers. docs/methods.md gives their sources."""
