# GPT-2, whose embedding is tied to its head and has an odd number of rows.
shardplan plan gpt2 --cluster a100-40gb:8 --batch 64 --seq 1024 --output plan.json
