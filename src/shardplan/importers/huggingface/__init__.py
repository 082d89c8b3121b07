"""Hugging Face configs, the built-in models, and the quantisation that a checkpoint states."""
