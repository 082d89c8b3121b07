"""The options that each engine can run, as masks on the tables."""
