"""Publishing a data file or a generated stream as events and delayed labels."""
