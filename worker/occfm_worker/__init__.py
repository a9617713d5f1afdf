"""The Kafka worker around the learner. Nothing in this package is a public Python interface."""
