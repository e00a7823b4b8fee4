"""Kafka clients, topic administration, record ordering, and the commands that read or write topics."""
