"""Trace transformers' ResNet-50 in training mode, and write it as `graph.json`."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification

import shardplan as sp

with torch.device("meta"):
    module = ResNetForImageClassification(ResNetConfig(num_labels=1000)).to(torch.bfloat16)
    images = torch.zeros(2048, 3, 224, 224, dtype=torch.bfloat16)
    labels = torch.zeros(2048, dtype=torch.long)

sp.from_torch(module.train(), {"pixel_values": images, "labels": labels}).save("graph.json")
