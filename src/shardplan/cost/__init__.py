"""A step's options on one mesh, and the tables of their time and memory."""
