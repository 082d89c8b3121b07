"""`plan`, `estimate` and `Plan`: what users call, and what they hold."""
