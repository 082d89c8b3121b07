"""A folder for each engine: its runtime, or its launch settings."""
