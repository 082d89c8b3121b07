# A recommender whose 200 GB table, with its optimiser state, nearly fills one node.
shardplan plan graph.json --cluster h100:8 --optimizer 'table=lazy_adam' --output plan.json
