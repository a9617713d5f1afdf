"""The real worker on an embedded broker, to try without any set-up."""
