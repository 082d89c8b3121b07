"""Attention and an MLP in MindSpore. Running this writes `block.mindir`, with no weights in it."""

from pathlib import Path

import mindspore as ms
from mindspore import nn, ops
from mindspore.train.mind_ir_pb2 import ModelProto

WIDTH, HEADS, BATCH, LENGTH = 4096, 32, 2, 2048


def dense(inputs, outputs):
    return nn.Dense(inputs, outputs, "zeros", has_bias=False, dtype=ms.float16)


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (dense(WIDTH, WIDTH) for _ in range(4))

    def heads(self, x):
        return x.reshape(BATCH, LENGTH, HEADS, -1).swapaxes(1, 2)

    def construct(self, x):
        scores = ops.matmul(self.heads(self.query(x)), self.heads(self.key(x)).swapaxes(2, 3))
        shares = ops.softmax(scores * (WIDTH // HEADS) ** -0.5)
        return self.out(ops.matmul(shares, self.heads(self.value(x))).swapaxes(1, 2).view(x.shape))


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.LayerNorm((WIDTH,), dtype=ms.float16) for _ in range(2))
        self.attention = Attention()
        self.up, self.down = dense(WIDTH, 4 * WIDTH), dense(4 * WIDTH, WIDTH)

    def construct(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(ops.gelu(self.up(self.second(x)), approximate="tanh"))


if __name__ == "__main__":
    path, example = Path(__file__).with_name("block.mindir"), ops.zeros((BATCH, LENGTH, WIDTH))
    ms.export(Block(), example.half(), file_name=str(path), file_format="MINDIR")
    model = ModelProto.FromString(path.read_bytes())
    for parameter in model.graph.parameter:
        parameter.ClearField("raw_data")
    path.unlink()  # MindSpore leaves it read-only
    path.write_bytes(model.SerializeToString())
