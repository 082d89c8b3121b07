# Adapters on Llama-8B's 4-bit weights, on two desktop cards.
shardplan plan llama3-8b --cluster rtx4090:2 --lora 16 --weights int4 --batch 8 --seq 2048 --output plan.json
