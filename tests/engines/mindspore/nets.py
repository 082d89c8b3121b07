"""Nets as people write them: layers, shared primitives, functions and tensor methods."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Mlp(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Dense(width, 4 * width), nn.Dense(4 * width, width)

    def construct(self, x):
        return self.down(ops.gelu(self.up(x), approximate="tanh"))


class Attention(nn.Cell):
    """One BatchMatMul and one Transpose serve all their uses."""

    def __init__(self, width, heads):
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Dense(width, width, has_bias=False) for _ in range(4)
        )
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.product, self.transpose = ops.BatchMatMul(), ops.Transpose()

    def construct(self, x):
        shape = (x.shape[0], x.shape[1], self.heads, -1)
        query = self.transpose(self.query(x).reshape(shape), (0, 2, 1, 3))
        key = self.transpose(self.key(x).reshape(shape), (0, 2, 3, 1))
        value = self.transpose(self.value(x).reshape(shape), (0, 2, 1, 3))
        mixed = self.product(ops.softmax(self.product(query, key) * self.scale), value)
        return self.out(self.transpose(mixed, (0, 2, 1, 3)).reshape(x.shape))


class Layer(nn.Cell):
    def __init__(self, width, heads):
        super().__init__()
        self.first, self.second = nn.LayerNorm((width,)), nn.LayerNorm((width,))
        self.attention, self.mlp = Attention(width, heads), Mlp(width)

    def construct(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Transformer(nn.Cell):
    def __init__(self, width, heads, layers):
        super().__init__()
        self.layers = nn.CellList([Layer(width, heads) for _ in range(layers)])

    def construct(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Squashed(nn.Cell):
    """MindSpore turns the all-reduce of a constant gradient into a product. This leaves none."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def construct(self, x):
        return ops.tanh(self.body(x))


class RmsNorm(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.scale = ms.Parameter(np.linspace(0.5, 1.5, width, dtype=np.float32))

    def construct(self, x):
        return x * ops.rsqrt(x.square().mean(-1, keep_dims=True) + 1e-5) * self.scale


class Language(nn.Cell):
    """A tied table, a fused projection, rotary positions, a mask, dropout and a padded loss."""

    def __init__(self, words, length, width, heads, dropout=0.0):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(words, width), RmsNorm(width)
        self.qkv, self.gate = (
            nn.Dense(width, 3 * width),
            nn.Dense(width, width, activation="sigmoid"),
        )
        self.dropout, self.loss = nn.Dropout(p=dropout), nn.CrossEntropyLoss(ignore_index=0)
        angles = np.outer(np.arange(length), np.linspace(0, 1, width // heads)).astype(np.float32)
        self.cos, self.sin = ms.Tensor(np.cos(angles)), ms.Tensor(np.sin(angles))
        self.hidden = ms.Tensor(np.triu(np.ones((length, length), bool), 1))
        self.heads = heads

    def by_head(self, x):
        return x.view(x.shape[0], x.shape[1], self.heads, -1).swapaxes(1, 2)

    def turned(self, x):
        half = x.shape[-1] // 2
        return x * self.cos + ops.cat((-x[..., half:], x[..., :half]), -1) * self.sin

    def construct(self, ids, labels):
        x = self.embedding(ids)
        query, key, value = ops.split(self.qkv(self.norm(x)), x.shape[-1], axis=-1)
        query, key = self.turned(self.by_head(query)), self.turned(self.by_head(key))
        scores = ops.matmul(query, key.swapaxes(2, 3)) / 4
        shares = ops.softmax(scores.masked_fill(self.hidden, -1e9))
        mixed = ops.matmul(shares, self.by_head(value)).swapaxes(1, 2).reshape(x.shape)
        x = x + self.dropout(ops.silu(mixed) * self.gate(x))
        logits = ops.matmul(x, self.embedding.embedding_table.T)
        return self.loss(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


class Vision(nn.Cell):
    def __init__(self):
        super().__init__()
        self.features = nn.SequentialCell(
            nn.Conv2d(3, 8, 3, has_bias=True),
            nn.BatchNorm2d(8),
            nn.LeakyReLU(0.3),
            nn.MaxPool2d(2, 2),
        )
        self.head = nn.Dense(8, 16)
        self.loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")

    def construct(self, images, labels):
        return self.loss(self.head(self.features(images).mean((2, 3))), labels)


class Tagger(nn.Cell):
    """Primitives that take only counts, and numbers as operands."""

    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.dense = nn.Dense(2 * width, width, activation="relu")

    def construct(self, ids):
        x = self.embedding(ids)
        return ops.tanh(self.dense(ops.cat((x + 1, x / 3), -1)).mean(1))


class Counting(Mlp):
    def __init__(self, width):
        super().__init__(width)
        self.steps = ms.Parameter(np.zeros(1, np.float32), requires_grad=False)

    def construct(self, x):
        ops.assign_add(self.steps, 1.0)
        return self.down(ops.gelu(self.up(x), approximate="tanh"))


class Rectified(Mlp):
    def construct(self, x):
        return self.down(ops.relu(self.up(x)))


def _detached(x):
    return ops.stop_gradient(x)


class Stopped(Mlp):
    def construct(self, x):
        return self.down(ops.gelu(_detached(self.up(x)), approximate="tanh"))


class ShardedByHand(Mlp):
    def __init__(self, width):
        super().__init__(width)
        matrix = ms.parallel.Layout((2, 4), ("dp", "tp"))
        self.up.matmul.shard(((8, 1), (1, 1)))
        self.down.matmul.shard((matrix("dp", "tp"), matrix("None", "tp")))
        self.first, self.left, self.right = (
            ops.ReLU().shard((splits,)) for splits in ((4, 1, 1), (2, 1, 4), (1, 8, 1))
        )

    def construct(self, x):
        x = self.first(self.up(x))
        return self.down(self.left(x + 1) - self.right(x * 2))


class Assorted(nn.Cell):
    """Slices, broadcasts and reductions, of a tensor with many readers."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(8, 16)
        self.shift = ms.Parameter(np.linspace(-1, 1, 128, dtype=np.float32).reshape(1, 8, 16))

    def construct(self, images):
        x = self.dense(images.mean(1)) + self.shift
        largest = ops.stack([x[:, 0], x[:, 1] * x[:, 2]], 1).max(axis=-1, keepdims=True)
        y = largest * ops.broadcast_to(self.shift[:, :2], (8, 2, 16))
        y = ops.matmul(ops.where(y > 0, y, ops.exp(y)).swapaxes(1, 2), x[:, :2])
        return ops.tanh(y.mean() + ops.cumsum(x, 1).sum(0) / 64 + ops.log_softmax(x)[0] / 4)


class Merged(nn.Cell):
    """The importer merges its norm, its pairs of transposes, and those before its products."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.dense = RmsNorm(width), nn.Dense(width, width)
        self.weight = ms.Parameter(np.eye(width, dtype=np.float32))

    def construct(self, x):
        y = self.dense(self.norm(x)).reshape(x.shape[0], x.shape[1], 8, -1).swapaxes(1, 2)
        scores = ops.matmul(ops.relu(y), ops.tanh(y).swapaxes(2, 3))
        mixed = ops.matmul(ops.softmax(scores), y).swapaxes(1, 3).swapaxes(2, 3).swapaxes(1, 3)
        return ops.tanh(ops.MatMul()(mixed.reshape(-1, x.shape[2]), self.weight.T))


class Plain(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = (ms.Parameter(np.eye(width, dtype=np.float32)) for _ in range(2))
        self.product, self.relu = ops.MatMul(), ops.ReLU()

    def construct(self, x):
        return self.relu(self.product(self.relu(self.product(x, self.up)), self.down))
