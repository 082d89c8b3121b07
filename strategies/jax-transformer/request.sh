# A transformer written in JAX; `python model.py` traces it into graph.json.
shardplan plan graph.json --cluster a100-40gb:8 --output plan.json
