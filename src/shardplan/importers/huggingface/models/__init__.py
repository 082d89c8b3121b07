"""A language model as a description, and the builder that makes a graph of one."""
