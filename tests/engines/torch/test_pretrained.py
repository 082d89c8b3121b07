"""The docs' training loop, under torchrun, against the same steps on one device."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.engine

MODEL = "openai-community/gpt2"


def one_devices_losses(torch, model, tokens):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for micro_batches in tokens:
        ids = micro_batches.flatten(0, 1)
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return [each.item() for each in losses]


@pytest.mark.sample()
def test_gpt2_follows_one_devices_loss_curve(engine, command, tmp_path, monkeypatch):
    torch, transformers = engine("torch"), engine("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"can't download {MODEL}: {error}")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "cost-model.md").read_text()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"])
    tokens = ids[:512].view(2, 4, 64).repeat(10, 1, 1, 1)
    torch.save(tokens, "tokens.pt")
    (tmp_path / "train.py").write_text(blocks("docs/torch.md", "python")[0])
    planning, launch = map(shlex.split, blocks("docs/torch.md", "sh")[0].splitlines())
    assert command(*planning[1:])[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    run = subprocess.run(
        [*torchrun, *launch[1:]],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        timeout=900,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    losses = list(map(float, re.findall(r"^loss (\S+)", run.stdout, re.MULTILINE)))
    assert losses == pytest.approx(one_devices_losses(torch, model, tokens), rel=1e-3)
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
