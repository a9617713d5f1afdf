"""Kafka messages in Avro, to columns and back."""
