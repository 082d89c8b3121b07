"""A stage's step, written once as a flat graph of plain operators and collectives."""
