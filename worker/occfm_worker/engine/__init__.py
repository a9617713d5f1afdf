"""One step: ordered records in, predictions and statistics out. No Kafka, clock or files."""
