"""One file for each outside form that a model comes in."""
