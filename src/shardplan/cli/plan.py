"""`shardplan plan`."""

from pathlib import Path
from typing import Annotated

from shardplan.api import planning as entry
from shardplan.cli import arguments
from shardplan.cli import model_options as shared
from shardplan.cli.model_options import RECIPE_HELP, option
from shardplan.cli.progress import progress_bar
from shardplan.importers.load import model_file
from shardplan.request.request import checked_time_limit

_TIME_LIMIT = "Like 30s or 2m. Then return the best plan so far, or else the first that fits."
_MESH = "One stage's devices, like 32x8 or dp=32,tp=8, slowest links first. Default: searched."
_PIN = (
    "Fix an operator's splits, 'up=[[2,1],[4,1]]', or a tensor's, 'w=[2,1]'. An axis name may"
    " stand for a count, and NAME may be a glob. Repeatable. Or MindSpore's operator strategy"
    " file, FILE.json."
)
_FOR_A_CONFIG = " Searched for a config; for any other model, only with auto."
_STAGES = RECIPE_HELP["pp"] + _FOR_A_CONFIG
_MICRO_BATCH = RECIPE_HELP["micro_batch"] + _FOR_A_CONFIG
_RECOMPUTE = "none, selective or full, in every layer. Default: chosen for each layer."


def plan(
    model: shared.Model,
    cluster: arguments.ClusterOption,
    per_node: arguments.PerNodeOption = None,
    network: arguments.NetworkOption = None,
    batch: shared.Batch = None,
    seq: shared.Seq = None,
    dim: shared.Dims = None,
    parameters: shared.Parameters = None,
    mesh: Annotated[str | None, option("SIZES", _MESH)] = None,
    memory: shared.Memory = None,
    pin: Annotated[list[str] | None, option("NAME=SPLITS", _PIN)] = None,
    dp: Annotated[str | None, option("N", RECIPE_HELP["dp"])] = None,
    tp: Annotated[str | None, option("N", RECIPE_HELP["tp"])] = None,
    cp: Annotated[str | None, option("N", RECIPE_HELP["cp"])] = None,
    ep: Annotated[str | None, option("N", RECIPE_HELP["ep"])] = None,
    pp: Annotated[str | None, option("N|auto", _STAGES)] = None,
    virtual_stages: Annotated[str | None, option("N", RECIPE_HELP["virtual_stages"])] = None,
    micro_batch: Annotated[str | None, option("N|auto", _MICRO_BATCH)] = None,
    zero: Annotated[int | None, option("STAGE", "Hold parameters to ZeRO 0, 1, 2 or 3.")] = None,
    recompute: Annotated[str | None, option("MODE", _RECOMPUTE)] = None,
    target: shared.Target = None,
    framework: shared.Framework = None,
    allow_uneven: arguments.UnevenOption = False,
    gap: Annotated[str, option("SHARE", "Stop once proven this close to the best.")] = "1%",
    time_limit: Annotated[str | None, option("TIME", _TIME_LIMIT)] = None,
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
    """Find the quickest layout of a model that fits in memory."""
    hardware = arguments.parse_cluster(cluster, per_node, network)
    pins = arguments.parse_pins(pin)
    if output is not None:
        pin_files = [Path(pins)] if isinstance(pins, str) else []
        arguments.check_output(output, [model_file(model), Path(cluster), *pin_files])
    with progress_bar("Candidates") as progress:
        found = entry.plan(
            shared.loaded(model, batch, seq, dim, parameters, hardware, decode),
            hardware,
            mesh=mesh,
            memory=memory,
            pins=pins,
            gap=gap,
            time_limit=checked_time_limit(time_limit),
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
            dp=dp,
            tp=tp,
            cp=cp,
            ep=ep,
            pp=pp,
            virtual_stages=virtual_stages,
            micro_batch=micro_batch,
            zero=zero,
            recompute=recompute,
            target=target,
            framework=framework,
            allow_uneven=allow_uneven,
            progress=progress,
        )
    shared.deliver(found, output, json)
