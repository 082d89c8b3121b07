"""Plans applied to engines, and written in their formats."""
