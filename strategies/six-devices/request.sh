# Llama-3B on six devices, under a limit that data parallelism misses.
shardplan plan llama3-3b --cluster a100-40gb:6 --batch 12 --seq 2048 --output plan.json
