"""What `estimate --settings` takes from its files before the model is loaded."""

from typing import NamedTuple

from shardplan.counts import read_count
from shardplan.engines.transformers.settings.reading import Settings, read_settings
from shardplan.errors import ShardplanError, warn


class Sizes(NamedTuple):
    """MODEL, `--batch` and `--seq`, any of which may be left out."""

    model: str | None
    batch: int | None
    seq: int | None


def from_files(
    paths: list[str], typed: Sizes, micro_batch: object, devices: int
) -> tuple[Settings, Sizes]:
    """The files' settings under the sizes that were typed, and the sizes to load the model with."""
    settings = read_settings(paths)
    if not (model := typed.model or settings.get("model")):
        raise ShardplanError("the settings have no base_model; give MODEL, such as llama3-8b")
    stated = settings.values.get("sequence")
    if typed.seq is None and not (stated and stated.key):
        usual = f"axolotl's default of {stated.value}" if stated else "the default"
        warn(f"the settings give no sequence length, so {usual} is priced; give --seq")
    batch = typed.batch
    if batch is None:
        batch = settings.batch_on(devices, read_count(micro_batch))
    seq = settings.get("sequence") if typed.seq is None else typed.seq
    return settings.overridden(batch=typed.batch, sequence=typed.seq), Sizes(model, batch, seq)
