"""transformers' `Trainer`, under DDP, FSDP2 or DeepSpeed, and the tools that launch it."""
