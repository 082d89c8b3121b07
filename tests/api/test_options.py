"""Python's keywords and the command's flags are the same options."""

import inspect
import re

import pytest

import shardplan as sp
from tests.models import chain, h100

ONLY_FLAGS = "cluster per_node network batch seq image_tokens dim parameters output json help"


@pytest.mark.parametrize("call", [sp.plan, sp.estimate])
def test_each_flag_is_a_keyword(command, call):
    flags = re.findall(
        r"^  (?:-h, )?--([a-z-]+)", command(call.__name__, "--help")[1], re.MULTILINE
    )
    names = {"pins" if flag == "pin" else flag.replace("-", "_") for flag in flags}
    keywords = set(inspect.signature(call).parameters) - {
        "graph",
        "cluster",
        "progress",
        "best_so_far",
    }
    assert names - set(ONLY_FLAGS.split()) == keywords and len(keywords) > 25


@pytest.mark.parametrize(
    ("call", "keyword"), [(sp.plan, "sequence_parallel"), (sp.estimate, "gap"), (sp.plan, "memroy")]
)
def test_an_unknown_keyword_is_a_type_error(call, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        call(chain(1), h100(1), **{keyword: 1})


@pytest.mark.parametrize("call", [sp.plan, sp.estimate])
def test_none_is_every_options_default(call):
    _, _, *keywords = inspect.signature(call).parameters
    assert call(chain(1), h100(2), **dict.fromkeys(keywords)) == call(chain(1), h100(2))
