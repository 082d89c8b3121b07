"""A finished plan as a record, its file format, and its steps in running order."""
