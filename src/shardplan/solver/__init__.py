"""Integer choices, cost tables and a memory limit in; choices and a bound out."""
