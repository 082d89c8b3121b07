"""`shardplan estimate`."""

from pathlib import Path
from typing import Annotated

from shardplan.api import estimating
from shardplan.cli import arguments
from shardplan.cli import model_options as shared
from shardplan.cli.arguments import count_option
from shardplan.cli.model_options import RECIPE_HELP, option
from shardplan.importers.load import model_file

_REPLICAS = f"{RECIPE_HELP['dp']} Default: the devices that are left."
_MICRO_BATCH = f"{RECIPE_HELP['micro_batch']} Default: its whole share, or 1 in a pipeline."
_SEQUENCE = "Whether --tp also splits the sequence, between attention and the MLP."


def estimate(
    model: shared.Model,
    cluster: arguments.ClusterOption,
    per_node: arguments.PerNodeOption = None,
    network: arguments.NetworkOption = None,
    batch: shared.Batch = None,
    seq: shared.Seq = None,
    dim: shared.Dims = None,
    parameters: shared.Parameters = None,
    dp: Annotated[int | None, count_option("--dp", _REPLICAS)] = None,
    tp: Annotated[int, count_option("--tp", RECIPE_HELP["tp"])] = 1,
    cp: Annotated[int, count_option("--cp", RECIPE_HELP["cp"])] = 1,
    ep: Annotated[int, count_option("--ep", RECIPE_HELP["ep"])] = 1,
    pp: Annotated[int, count_option("--pp", RECIPE_HELP["pp"])] = 1,
    virtual_stages: Annotated[
        int, count_option("--virtual-stages", RECIPE_HELP["virtual_stages"])
    ] = 1,
    micro_batch: Annotated[int | None, count_option("--micro-batch", _MICRO_BATCH)] = None,
    zero: Annotated[int, option("STAGE", "ZeRO 0, 1, 2 or 3.")] = 0,
    recompute: Annotated[str, option("MODE", "none, selective or full.")] = "none",
    sequence_parallel: Annotated[bool, option("", _SEQUENCE)] = True,
    memory: shared.Memory = None,
    target: shared.Target = None,
    framework: shared.Framework = None,
    allow_uneven: arguments.UnevenOption = False,
    inference: shared.Inference = False,
    optimizer: shared.Optimizer = None,
    precision: shared.Precision = None,
    weights: shared.Weights = None,
    compute: shared.Compute = None,
    gradients: shared.Gradients = None,
    optimizer_state: shared.OptimizerState = None,
    freeze: shared.Freeze = None,
    lora: shared.Lora = None,
    decode: shared.Decode = False,
    context: shared.Context = None,
    kv_cache: shared.KVCache = None,
    prompt_tokens: shared.PromptTokens = None,
    output_tokens: shared.OutputTokens = None,
    output: shared.Output = None,
    json: shared.Json = False,
) -> None:
    """Price one recipe: its step time, its memory, and where both go."""
    hardware = arguments.parse_cluster(cluster, per_node, network)
    if output is not None:
        arguments.check_output(output, [model_file(model), Path(cluster)])
    found = estimating.estimate(
        shared.loaded(model, batch, seq, dim, parameters, hardware, decode),
        hardware,
        dp=dp,
        tp=tp,
        cp=cp,
        ep=ep,
        pp=pp,
        virtual_stages=virtual_stages,
        micro_batch=micro_batch,
        zero=zero,
        recompute=recompute,
        sequence_parallel=sequence_parallel,
        memory=memory,
        inference=inference,
        optimizer=arguments.parse_optimizers(optimizer),
        precision=precision,
        weights=weights,
        compute=compute,
        gradients=gradients,
        optimizer_state=optimizer_state,
        freeze=freeze or (),
        lora=lora,
        decode=decode,
        context=context,
        kv_cache=kv_cache,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        target=target,
        framework=framework,
        allow_uneven=allow_uneven,
    )
    shared.deliver(found, output, json)
