# Attention written with BatchMatMul and Softmax, with more devices than sequences.
shardplan plan graph.json --cluster a100-80gb:8 --output plan.json
