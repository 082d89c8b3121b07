"""What is asked, checked once: options, pins, precision, and the engine that it is for."""
