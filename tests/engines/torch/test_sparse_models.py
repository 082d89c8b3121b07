"""Models with indexers, streams or Llama 4's experts in one process: resuming, hooks and limits."""

import copy

import pytest

import shardplan as sp
from tests.engines.torch.loop.test_trainer import examples, trainer_of
from tests.models import h100, saved
from tests.small_models import small_config

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:no gradient reaches")]

FLOAT32 = dict.fromkeys(("weights", "compute", "gradients"), "float32")


@pytest.fixture
def torch(engine):
    """This process is the only rank."""
    torch, dist = engine("torch"), engine("torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    yield torch
    dist.destroy_process_group()


@pytest.fixture
def module_of(engine, torch):
    transformers = engine("transformers")

    def module_of(model_type, **changes):
        config = transformers.AutoConfig.for_model(**small_config(model_type) | changes)
        config.get_text_config().use_cache = False
        return transformers.AutoModelForCausalLM.from_config(config).train()

    return module_of


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(model_type, lora=None, **changes):
        graph = sp.load(saved(tmp_path, small_config(model_type) | changes), batch=1, seq=16)
        return sp.estimate(graph, h100(1), lora=lora, **FLOAT32)

    return plan_of


@pytest.fixture
def batch(torch):
    ids = torch.randint(1, 60, (1, 16))
    return {"input_ids": ids, "labels": ids.clone()}


def test_a_checkpoint_has_all_the_state_that_a_new_optimiser_asks_for(torch, engine):
    class WithAnIdleLayer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.idle = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.used(x).square().mean()

    states = engine("torch.distributed.checkpoint.state_dict")
    module, x = WithAnIdleLayer(), torch.randn(2, 4)
    plan = sp.estimate(sp.from_torch(module, (x,)), h100(1), **FLOAT32)
    trained, new = sp.to_torch(plan, module), sp.to_torch(plan, module)
    optimizer = torch.optim.AdamW(trained.parameters())
    sp.forward_backward(trained, x), optimizer.step()
    _, kept = states.get_state_dict(trained, optimizer)
    _, wanted = states.get_state_dict(new, torch.optim.AdamW(new.parameters()))
    assert kept["state"].keys() == wanted["state"].keys() == {"used.weight", "used.bias"}


@pytest.mark.sample()
def test_a_loss_that_reads_an_indexer_warns_that_it_is_frozen(module_of, plan_of):
    def penalise(model, _, outputs):
        outputs.loss = outputs.loss + model.model.layers[0].self_attn.indexer.wk.weight.sum()

    (module := module_of("deepseek_v32")).register_forward_hook(penalise)
    with pytest.warns(UserWarning, match=r"reads .*indexer\.wk\.weight, which no gradient reaches"):
        sp.to_torch(plan_of("deepseek_v32"), module)


@pytest.mark.sample()
def test_trainer_resumes_with_the_indexers_that_it_saved(torch, engine, module_of, tmp_path):
    transformers = engine("transformers")
    data = [each | {"labels": each["input_ids"]} for each in examples(int)]

    def trained(folder, checkpoint=None):
        module = module_of("deepseek_v32")  # with other random weights each time
        trainer = trainer_of(sp.Trainer, transformers, module, data, tmp_path / folder)
        trainer.args.optim, trainer.args.learning_rate = "adamw_torch", 1e-3
        trainer.train(checkpoint)
        return {name: x.full_tensor() for name, x in trainer.model.named_parameters()}

    first = trained("first")
    torch.testing.assert_close(trained("second", str(tmp_path / "first/checkpoint-1")), first)


def test_only_a_users_changes_keep_a_part_from_being_restated(engine, torch):
    from shardplan.importers.torch.kernels.stock import is_stock

    kind = engine("transformers.models.llama4.modeling_llama4").Llama4TextRMSNorm
    recorded, hooked, patched = kind(4), kind(4), kind(4)
    engine("transformers.utils.output_capturing").install_output_capuring_hook(recorded, "x", 0)
    hooked.register_forward_pre_hook(lambda *_: None)
    patched.forward = lambda x: x
    assert is_stock(recorded, kind.__name__)
    for changed in (hooked, patched, type(kind.__name__, (kind,), {})(4), torch.nn.Identity()):
        assert not is_stock(changed, kind.__name__)


@pytest.mark.parametrize(
    ("model_type", "part"),
    [("llama4_text", part) for part in ("experts", "router")]
    + [("deepseek_v4", part) for part in ("q_b_norm", "attn_hc", "compressor", "scorer")]
    + [("deepseek_v4", part) for part in ("compressor.kv_norm", "indexer.kv_norm")],
)
@pytest.mark.filterwarnings("ignore:.* no rule")
@pytest.mark.sample(0)
def test_a_hook_on_a_restated_part_is_traced(module_of, batch, model_type, part):
    module, calls = module_of(model_type), []
    hooked = next(each for name, each in module.named_modules() if name.endswith(part))
    hooked.register_forward_hook(lambda *_: calls.append(part))
    sp.from_torch(module, (), batch)
    assert calls


@pytest.mark.sample()
def test_adapters_on_llama4s_experts_are_traced(engine, module_of, batch):
    peft = engine("peft")
    targets = {"target_modules": [], "target_parameters": ["feed_forward.experts.gate_up_proj"]}
    module = peft.get_peft_model(module_of("llama4_text"), peft.LoraConfig(r=2, **targets))
    read = {name for node in sp.from_torch(module, (), batch).nodes for name in node.inputs}
    assert any("experts.lora_A" in name for name in read)


@pytest.mark.sample()
def test_the_best_expert_is_chosen_where_sigmoids_saturate(torch, module_of, plan_of, batch):
    module = module_of("llama4_text", num_experts_per_tok=1)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter += (100 if "router" in name else 0.15) * torch.randn_like(parameter)
    wanted = copy.deepcopy(module)(**batch).loss.item()
    loss = sp.forward_backward(
        sp.to_torch(plan_of("llama4_text", num_experts_per_tok=1), module), **batch
    )
    assert loss.item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.sample()
def test_dropout_in_sparse_attention_is_named(module_of, plan_of, model_type):
    with pytest.raises(sp.ShardplanError, match=r"is 0\.1; .* with attention_dropout=0\.0"):
        sp.to_torch(plan_of(model_type), module_of(model_type, attention_dropout=0.1))


@pytest.mark.sample()
def test_packing_in_sparse_attention_is_named(torch, module_of, plan_of, batch):
    sharded = sp.to_torch(plan_of("deepseek_v32"), module_of("deepseek_v32"))
    ends = torch.tensor([0, 6, 16], dtype=torch.int32)
    packing = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 10, "max_length_k": 10}
    with pytest.raises(sp.ShardplanError, match="cu_seq_lens_q asks; leave it out"):
        sharded(**batch, **packing)


def test_a_wrappers_plan_names_the_class_to_load(module_of, plan_of):
    with pytest.raises(sp.ShardplanError, match="AutoModelForImageTextToText, or plan its text_c"):
        sp.to_torch(plan_of("llama4"), module_of("llama4"))


def test_a_missing_adapter_suggests_naming_the_layers(engine, module_of, plan_of):
    peft = engine("peft")
    module = peft.get_peft_model(module_of("llama"), peft.LoraConfig(r=2))
    with pytest.raises(sp.ShardplanError, match=r"lora_A.*which the model lacks.*--lora R:q_proj"):
        sp.to_torch(plan_of("llama", lora=2), module)


def test_streams_take_no_adapter_by_default(tmp_path):
    from shardplan.graph.rewrites.adapters import Adapters, with_adapters

    graph = sp.load(saved(tmp_path, small_config("deepseek_v4")), seq=16)
    adapted = [name for name in with_adapters(graph, Adapters(2)).tensors if "lora_A" in name]
    assert adapted and not [name for name in adapted if "_hc" in name or "hc_head" in name]
