"""Write the `.mindir` files beside this script. Run it with a Python that has MindSpore 2.10."""

import json
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.train import serialization
from mindspore.train.mind_ir_pb2 import ModelProto

HERE = Path(__file__).parent


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Dense(32, 96), nn.Dense(32, 32, has_bias=False)

    def construct(self, x):
        batch, length, _ = x.shape
        q, k, v = ops.split(self.qkv(x), 32, axis=-1)
        q = q.reshape(batch, length, 4, 8).transpose(0, 2, 1, 3)
        k = k.reshape(batch, length, 4, 8).transpose(0, 2, 3, 1)
        v = v.reshape(batch, length, 4, 8).transpose(0, 2, 1, 3)
        mixed = ops.matmul(ops.softmax(ops.matmul(q, k) / 8**0.5, axis=-1), v)
        return self.out(mixed.transpose(0, 2, 1, 3).reshape(batch, length, 32))


class Language(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(48, 32), nn.LayerNorm((32,))
        self.attention = Attention()
        self.head = nn.SequentialCell(nn.GELU(), nn.Dropout(p=0.1), nn.Dense(32, 48))
        self.loss = nn.CrossEntropyLoss()

    def construct(self, ids, labels):
        x = self.embedding(ids)
        x = x + self.attention(self.norm(x))
        return self.loss(self.head(x).reshape(-1, 48), labels.reshape(-1))


class Vision(nn.Cell):
    def __init__(self):
        super().__init__()
        self.features = nn.SequentialCell(
            nn.Conv2d(3, 8, 3, stride=2, has_bias=True),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, pad_mode="same"),
            nn.Conv2d(8, 8, 3, pad_mode="pad", padding=1, group=2),
            nn.AvgPool2d(2, 2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Dense(8, 10)
        self.loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")

    def construct(self, images, labels):
        return self.loss(self.head(self.features(images)), labels)


class Mint(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = mint.nn.Embedding(48, 32), mint.nn.LayerNorm(32)
        self.up = mint.nn.Linear(32, 64)

    def construct(self, ids, target):
        a, b = mint.split(self.up(self.norm(self.embedding(ids))), 32, -1)
        x = mint.nn.functional.silu(a) * mint.nn.functional.gelu(b)
        scores = mint.bmm(x, mint.permute(x, (0, 2, 1)))
        hidden = mint.triu(mint.ones((16, 16)), 1) > 0
        x = mint.matmul(mint.softmax(scores.masked_fill(hidden, -1e9), -1), x)
        x = mint.cat([mint.mean(x, 1), mint.sum(x[:, 1:], 1), mint.add(x[:, 0], 1.0)], -1)
        return mint.nn.functional.mse_loss(x, target)


class Dynamic(nn.Cell):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def construct(self, x):
        return self.attention(x).mean(axis=1)


class Reused(nn.Cell):
    @ms.lazy_inline
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(8, 8)

    def construct(self, x):
        return ops.relu(self.dense(x))


class Calls(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.SequentialCell(Reused(), Reused())

    def construct(self, x):
        return ops.lgamma(self.layers(x))


class Branch(nn.Cell):
    def construct(self, x):
        if x.sum() > 0:
            return ops.relu(x)
        return x * 2


def zeros(*shape, dtype=np.float32):
    return ms.Tensor(np.zeros(shape, dtype))


def export(name, net, *inputs):
    """The file, less its weights' data. Returns what MindSpore says of the parameters."""
    with tempfile.TemporaryDirectory() as folder:
        ms.export(net.set_train(), *inputs, file_name=f"{folder}/{name}", file_format="MINDIR")
        (path,) = Path(folder).glob("*.mindir")
        model = ModelProto.FromString(path.read_bytes())
    for weight in model.graph.parameter:
        weight.ClearField("raw_data")
    (HERE / path.name).write_bytes(model.SerializeToString())
    return {each.name: [each.shape, each.requires_grad] for each in net.get_parameters()}


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    ids, labels = zeros(8, 16, dtype=np.int32), zeros(8, dtype=np.int32)
    nets = {
        "language": (Language(), ids, ids),
        "vision": (Vision(), zeros(8, 3, 32, 32), labels),
        "mint": (Mint(), ids, zeros(8, 96)),
        "dynamic": (Dynamic(), ms.Tensor(shape=[None, None, 32], dtype=ms.float32)),
        "calls": (Calls(), zeros(4, 8)),
        "branch": (Branch(), zeros(4, 8)),
    }
    parameters = {name: export(name, *given) for name, given in nets.items()}
    serialization.TOTAL_SAVE = 0  # past this size, weights are saved beside the file
    parameters["external_graph"] = export("external", nn.Dense(8, 4), zeros(4, 8))
    (HERE / "parameters.json").write_text(json.dumps(parameters) + "\n")
