# A wide MLP with few tokens, on one node.
shardplan plan graph.json --cluster h100:8 --output plan.json
