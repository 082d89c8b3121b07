"""A plan as the file of one of the `Trainer`'s tools, and a verdict on what that file costs.

The verdict's figures are those of an estimate of what the file states, so they are what reading it
back gives, even where the tool can't run the plan exactly.
"""

import math
import shlex
from dataclasses import replace

from shardplan.engines.launch import export as launch
from shardplan.engines.registry import find_engine
from shardplan.engines.transformers.settings import script
from shardplan.engines.transformers.settings.accelerate import ACCELERATE
from shardplan.engines.transformers.settings.axolotl import AXOLOTL, SHARDED_LOADING
from shardplan.engines.transformers.settings.deepspeed import DEEPSPEED
from shardplan.engines.transformers.settings.setup import Setup, as_flags, without_usual
from shardplan.engines.transformers.settings.tool import Tool
from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.images import image_tokens
from shardplan.planner.estimate import priced_recipe
from shardplan.planner.preparation import tables_for
from shardplan.planner.replan import graph_of
from shardplan.render.text import listed, printable
from shardplan.request.checking import estimate_request
from shardplan.request.recipe_engine import RecipeEngine, Run
from shardplan.result.record import PlanRecord
from shardplan.units import show_bytes, show_seconds

_TOOLS = {tool.name: tool for tool in (script.SCRIPT, ACCELERATE, DEEPSPEED, AXOLOTL)}
# An estimate is solved to within a thousandth, so nearer figures than this are the same.
_SAME = 2e-3
# The options that a launcher's or a backend's file has no key for.
_OF_THE_SCRIPT = ("weights", "lora", "optimizer", "recompute", "fused_loss", "objective")


def written(name: str, plan: PlanRecord) -> tuple[str, str]:
    """The file's text, and the verdict, which is also among its comments if it can have any."""
    tool, engine = _TOOLS[name], find_engine("transformers")
    assert isinstance(engine, RecipeEngine)
    with naming("the plan's graph"):
        graph = graph_of(plan)
    priced, setup, reasons = _for_tool(tool, engine, graph, plan)
    run = launch.run_of(engine, graph, priced)
    verdict = [printable(f"Recipe: {run.workload.request.flags_of(run.recipe)}")]
    verdict += launch.wrapped(_compared(priced, plan, tool, reasons), launch.memory(engine, run))
    verdict += launch.wrapped(*_remarks(run, setup, priced), *tool.remarks(setup))
    verdict += map(printable, _how_to_use(tool, setup, run, graph))
    heading = launch.heading(tool.title, run, plan, verdict) if tool.has_comments else ""
    return heading + tool.text(setup), "\n".join(verdict)


def _for_tool(
    tool: Tool, engine: RecipeEngine, graph: Graph, plan: PlanRecord
) -> tuple[PlanRecord, Setup, list[str]]:
    """The estimate of the nearest setup that the tool runs, and why that is not the plan's own.

    A plan that was searched is searched again, if the tool has another backend or it doesn't fit.
    """
    if tool is AXOLOTL and plan._context.request.freeze:
        raise ShardplanError(
            f"{tool.title} gets no settings for --freeze; plan again without it, or export --to"
            " accelerate"
        )
    launched = launch.for_engine(engine, graph, plan)
    own = Setup.of(launch.run_of(engine, graph, launched))
    setup, reasons = _nearest(tool, own)
    priced = _priced(setup, engine, graph, launched)
    if not plan._is_estimate and (setup.backend.name != own.backend.name or not priced.fits):
        request = replace(
            priced._context.request,
            constraints=launched._context.request.constraints,
            zero=plan._context.request.zero if setup.backend.name == "deepspeed" else None,
            backend=replace(setup.backend, stage=None),
            searches_offload=plan._context.request.searches_offload,
        )
        found = launch.searched(engine, graph, plan, request)
        setup, _ = _nearest(tool, Setup.of(launch.run_of(engine, graph, found)))
        priced = _priced(setup, engine, graph, launched)
    return priced, setup, reasons


def _nearest(tool: Tool, setup: Setup) -> tuple[Setup, list[str]]:
    """First without what no tool's file can state."""
    reasons = []
    if setup.adapters and setup.adapters.has_dropout and setup.targets.parameters:
        setup = replace(setup, adapters=replace(setup.adapters, has_dropout=False))
        reasons.append("PEFT takes no dropout with adapters on the experts or the routers")
    if setup.backend.quantizes_in_turn:
        setup = replace(setup, backend=replace(setup.backend, quantizes_in_turn=False))
        reasons.append(f"{SHARDED_LOADING} needs FSDP1, and exports are for FSDP2")
    setup, more = tool.nearest(setup)
    return setup, reasons + more


def _priced(setup: Setup, engine: RecipeEngine, graph: Graph, plan: PlanRecord) -> PlanRecord:
    """Under the plan's limits, and at its prices."""
    asked, cluster = plan._context.request, plan._context.cluster
    options = setup.options() | {"freeze": asked.freeze, "framework": asked.framework}
    request = replace(
        estimate_request(graph, cluster, engine, options),  # type: ignore[arg-type]
        memory_limit_bytes=asked.memory_limit_bytes,
        host_limit_bytes=asked.host_limit_bytes,
    )
    return priced_recipe(tables_for(graph, cluster, request), sequence_parallel=True)


def _compared(priced: PlanRecord, plan: PlanRecord, tool: Tool, reasons: list[str]) -> str:
    words = f"Predicted step: {show_seconds(priced.step_seconds)}."
    pairs = (
        (priced.step_seconds, plan.step_seconds),
        (priced.peak_memory_bytes, plan.peak_memory_bytes),
    )
    is_same = all(math.isclose(new, old, rel_tol=_SAME) for new, old in pairs)
    if is_same and plan.target == "transformers" and not reasons:
        return f"{words} These are the {'estimate' if plan._is_estimate else 'plan'}'s own figures."
    if plan.target != "transformers":
        reasons = ["it was not for --target transformers", *reasons]
    how = "priced" if plan._is_estimate else "planned"
    return (
        f"{words} The saved plan takes {show_seconds(plan.step_seconds)} and"
        f" {show_bytes(plan.peak_memory_bytes)}. It was {how} again for {tool.title}, since"
        f" {listed(reasons or ['no key sets its types'])}."
    )


def _remarks(run: Run, setup: Setup, priced: PlanRecord) -> list[str]:
    """On what no file can set."""
    request, remarks = run.workload.request, []
    if priced.host_memory_bytes:
        sizes = show_bytes(priced.host_memory_bytes), show_bytes(priced._host_limit_bytes)
        remarks.append("It offloads {} of each node's main memory, of {}.".format(*sizes))
    if request.freeze:
        remarks.append(f"Set requires_grad to False on {listed(request.freeze)}.")
    if script.optimizer_name(setup) == "adamw_torch_8bit":
        remarks.append("Under FSDP2 the 8-bit optimiser is torchao's, so install that.")
    return remarks


def _how_to_use(tool: Tool, setup: Setup, run: Run, graph: Graph) -> list[str]:
    """Lines that are not wrapped, so that each can be copied."""
    lines = []
    if tool is not AXOLOTL:
        lines += launch.wrapped(*_script_remarks(tool, setup))
    if not tool.configures_trainer:
        lines.append(f"In train.py, cut sequences to {setup.sequence} tokens, and pass:")
        more = {"deepspeed": "FILE"} if tool is DEEPSPEED else {}
        lines += [f"  {call}" for call in script.calls(setup, **more)]
    lines += ["Launch it with:", f"  {tool.launch(setup)}"]
    if tool is not script.SCRIPT:
        words = ["--settings", "FILE", *_flags_to_read_back(tool, setup, run, graph)]
        lines += ["To price it again, give shardplan estimate the model, the cluster and:"]
        lines += [f"  {shlex.join(words)}"]
    if not tool.configures_trainer and setup.adapters and setup.adapters.has_dropout:
        lines.append("That leaves out the adapters' dropout, which only axolotl's file states.")
    return lines


def _script_remarks(tool: Tool, setup: Setup) -> list[str]:
    remarks = []
    if setup.objective == "dpo":
        remarks.append("For DPO, TRL's DPOConfig takes the place of TrainingArguments.")
    if setup.objective == "dpo" and setup.fused_loss:
        remarks.append(
            "The memory assumes TRL 1.21, whose trainers always run the head in chunks, so no key"
            " is set for --fused-loss. With a TRL that holds the whole logits, add"
            " use_liger_kernel=True."
        )
    if setup.optimizer == "muon" and (setup.backend.name != "deepspeed" or tool is ACCELERATE):
        remarks.append(
            "The Trainer has no name for Muon, so pass it optimizers=, with Muon for the layers'"
            " matrices and AdamW for the rest."
        )
    if setup.quantized:
        remarks.append("Don't call prepare_model_for_kbit_training, which widens the embeddings.")
    return remarks


def _flags_to_read_back(tool: Tool, setup: Setup, run: Run, graph: Graph) -> list[str]:
    options, request = setup.options(), run.workload.request
    flags = {"image_tokens": image_tokens(graph) or None}
    if not tool.configures_trainer:
        flags["seq"] = setup.sequence
        if tool is ACCELERATE:
            flags |= {"batch": setup.batch, "micro_batch": setup.micro_batch}
        flags |= {keyword: options.get(keyword) for keyword in _OF_THE_SCRIPT}
        if setup.offload.activations:
            flags["offload"] = options["offload"]
        if setup.dtype == "float32" and setup.backend.name != "deepspeed":
            flags |= {keyword: options.get(keyword) for keyword in ("precision", "compute")}
    words = as_flags(without_usual({k: value for k, value in flags.items() if value is not None}))
    words += [word for glob in request.freeze for word in ("--freeze", glob)]
    return words + (["--framework", name] if isinstance(name := request.framework, str) else [])
