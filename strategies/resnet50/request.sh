# ResNet-50 from PyTorch, with 256 images for each device. model.py writes the graph.
shardplan plan graph.json --cluster a100-40gb:8 --optimizer momentum --output plan.json
