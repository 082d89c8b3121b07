"""Lower bounds on a block's time and memory, for many meshes at once and with none of their tables.

Three things are given up, and each can only lower a price:

- A *coarse layout* says of each mesh axis only whether it splits tokens, splits something else,
  holds a partial sum or is idle. It forgets the dimension and the axes' order (`meshes.py`).
  Strategies whose operands then lie alike become one, at the least of their prices
  (`strategies.py`).
- Each result leads to only one reader, so a block is a tree (`trees.py`), and one pass from its
  leaves to its root finds its least cost (`sums.py`).
- Memory is an even share of what one device would hold (`whole_bytes.py`), plus what parameters
  and kept activations take beyond that.

The prices themselves come from the functions that fill the tables. Arrays have the meshes as their
last axis.
"""
