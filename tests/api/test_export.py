"""`Plan.export` gives what the command writes."""

import pytest

import shardplan as sp
from tests.models import h100, llama


@pytest.mark.parametrize(("to", "word"), [("PyTorch", "PARAMETERS"), ("megatron", "--seq-length")])
def test_the_text_is_the_commands(command, tmp_path, to, word):
    plan = sp.plan(llama(tmp_path), h100(2), target="torch")
    plan.save(tmp_path / "plan.json")
    text = plan.export(to, tmp_path / "layout")
    assert word in text and (tmp_path / "layout").read_text() == text
    assert command("export", tmp_path / "plan.json", "--to", to)[:2] == (0, text)


def test_an_unknown_format_is_named(tmp_path):
    with pytest.raises(sp.ShardplanError, match="unknown format 'vlm'; did you mean vllm"):
        sp.plan(llama(tmp_path), h100(1)).export("vlm")
