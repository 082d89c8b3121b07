"""A plan for something else is refused before any collective, and the module is left alone."""

import pytest

import shardplan as sp
from tests.engines.torch.test_training import traced
from tests.models import h100, saved

pytestmark = pytest.mark.engine


@pytest.fixture
def refused(fake_ranks, engine):
    from tests.engines.torch.jobs.measuring import Collectives

    def check(message, plan, module):
        before = {name: (id(x), x.clone()) for name, x in module.named_parameters()}
        with Collectives() as seen, pytest.raises(sp.ShardplanError, match=message):
            sp.to_torch(plan, module)
        assert not seen.counts and "forward" not in vars(module)
        for name, x in module.named_parameters():
            assert id(x) == before[name][0] and x.equal(before[name][1])

    fake_ranks(4)
    return check


@pytest.fixture
def plan(engine):
    engine("transformers")
    return sp.plan(traced("mlp"), h100(4), zero=3, target="torch")


def test_another_model(refused, plan, engine):
    from tests.engines.torch.jobs.models import mlp

    nn = engine("torch.nn")
    refused(r"0\.weight has shape \(24, 12\), but \(20, 12\) in the plan", plan, mlp(hidden=24))
    refused(r"the plan has a parameter 2\.weight, which the model lacks", plan, mlp()[:2])
    refused(r"the model has a parameter 3\.weight", plan, mlp().append(nn.LayerNorm(6)))
    refused("1 is GeLU in the plan, but the model has ReLU in 1", plan, mlp(activation=nn.ReLU))


def test_another_config(refused, tmp_path):
    from tests.engines.torch.jobs.models import LLAMA, language_model

    plan = sp.plan(sp.load(saved(tmp_path, LLAMA), batch=4, seq=8), h100(4), mesh=(4,))
    other = language_model(LLAMA | {"hidden_act": "gelu"})
    refused(r"model\.layers\.0\.mlp\.act_fn is SiLU in the plan", plan, other)
    other = language_model(LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 4})
    refused(r"model\.layers\.0\.self_attn\.q_rotary is .*heads=8.*heads=4", plan, other)


def test_another_device_count(refused):
    from tests.engines.torch.jobs.models import mlp

    refused("the plan is for 8 devices, but this job has 4", sp.plan(traced("mlp"), h100(8)), mlp())


def test_no_process_group(plan):
    from tests.engines.torch.jobs.models import mlp

    with pytest.raises(sp.ShardplanError, match="init_process_group"):
        sp.to_torch(plan, mlp())


def test_other_inputs(fake_ranks, plan, engine):
    from tests.engines.torch.jobs.measuring import Collectives
    from tests.engines.torch.jobs.models import mlp

    fake_ranks(4)
    torch, sharded = engine("torch"), sp.to_torch(plan, mlp())
    with Collectives() as seen:
        with pytest.raises(sp.ShardplanError, match=r"input has shape \(2, 12\), but \(8, 12\)"):
            sharded(torch.ones(2, 12))
        with pytest.raises(sp.ShardplanError, match="input requires a gradient, but the plan"):
            sharded(torch.ones(8, 12, requires_grad=True))
        with pytest.raises(sp.ShardplanError, match="share of input has shape"):
            sharded.from_share("input", torch.ones(3, 5))
    assert not seen.counts
    with pytest.raises(sp.ShardplanError, match="sharded already"):
        sp.to_torch(plan, sharded)


def test_what_torch_cannot_run_is_named(refused, engine):
    torch = engine("torch")

    class Complex(torch.nn.Module):
        def forward(self, x):
            return torch.view_as_complex(x) * 2

    graph = sp.from_torch(Complex(), torch.ones(8, 2))
    refused(r"can't run mul \(complex, where the caller", sp.plan(graph, h100(4)), Complex())
    module = torch.nn.Sequential(torch.nn.ReLU())
    request = {"allow_uneven": True, "pins": {"0": [[4]]}, "mesh": (4,)}
    plan = sp.plan(sp.from_torch(module, torch.ones(5)), h100(4), **request)
    refused("can't run 0, whose uneven splits leave a device nothing", plan, module)


def test_a_bare_meta_parameter_is_warned_of(fake_ranks, engine):
    from tests.engines.torch.jobs.features import Dropped

    fake_ranks(4)
    torch = engine("torch")
    with torch.device("meta"):
        module, x = Dropped(), torch.ones(64, 64)
    with pytest.warns(UserWarning, match="no reset_parameters method sets scale"):
        sp.to_torch(sp.plan(sp.from_torch(module, x), h100(4)), module)


def test_a_graph_with_its_own_names(refused, engine):
    nn, graph = engine("torch.nn"), sp.Graph()
    x = graph.op(
        "MatMul", graph.input("x", (8, 4)), graph.parameter("0.weight", (4, 4)), transpose_b=True
    )
    graph.op("ReLU", x, name="act")
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
    refused("act is ReLU in the plan, but the model has Tanh", sp.plan(graph, h100(4)), module)


def test_a_custom_backward_pass_or_a_gradient_hook(refused, engine):
    from tests.engines.torch.jobs.habits import Around

    torch = engine("torch")

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient)

    module = Around(lambda _, a, b: Reversal.apply(a) * b)
    plan = sp.plan(sp.from_torch(module, torch.ones(8, 8)), h100(4))
    refused("can't run the custom backward pass of Reversal", plan, module)
    module.first.bias.register_hook(torch.neg)
    refused(r"first\.bias has a gradient hook", plan, module)
