"""MindSpore's MindIR files, read without MindSpore."""
