"""The settings files of accelerate, DeepSpeed and axolotl: read, written and improved.

A `Setup` is a fine-tuning run in terms that all the tools share. Each tool's module maps its keys
to and from one. `reading` and `choosing` make an estimate's options from files, `advice` looks for
better settings, and `export` writes a plan's.
"""
