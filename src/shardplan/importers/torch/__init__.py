"""PyTorch modules, through torch.export, and `.pt2` files."""
