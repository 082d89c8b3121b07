"""How one tensor lies on a mesh, and the cheapest way between two layouts."""
