"""The HTTP server: metrics, health probes and the live page."""
