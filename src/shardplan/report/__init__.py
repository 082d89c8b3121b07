"""A plan, or an operator's strategies, as text for people."""
