"""The operator families. Every file here is imported, and its classes register themselves."""
