"""Devices, links, clusters and meshes, and the time of one kernel or one collective."""
