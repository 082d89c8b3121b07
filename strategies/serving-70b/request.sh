# Llama-70B serving 64 sequences of 8,192 tokens, on one node.
shardplan plan llama3-70b --cluster h100:8 --decode --context 8192 --batch 64 --prompt-tokens 7680 --output-tokens 1024 --output plan.json
