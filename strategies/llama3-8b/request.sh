# Llama-8B on 32 nodes, with four times as many devices as sequences.
shardplan plan llama3-8b --cluster h100:256 --mesh 32x8 --batch 64 --seq 8192 --output plan.json
