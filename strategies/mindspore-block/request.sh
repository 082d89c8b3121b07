# Attention and an MLP exported from MindSpore by export.py, with more devices than sequences.
shardplan plan block.mindir --cluster a100-80gb:8 --output plan.json
