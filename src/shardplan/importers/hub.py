"""A config from the Hugging Face Hub. Nothing else of the repository is fetched."""

import re
from pathlib import Path

from shardplan.errors import ShardplanError
from shardplan.extras import require


def is_model_id(text: str) -> bool:
    """`owner/name`, unless `owner` is a folder here: then it is a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", text)
    return match is not None and not Path(match[1]).exists()


def download_config(model_id: str) -> str:
    """The path of its `config.json` in huggingface_hub's cache."""
    hub = require("huggingface_hub", "hub", f"{model_id} is not a file, and fetching it")
    try:
        return str(hub.hf_hub_download(model_id, "config.json"))
    except Exception as error:  # its HTTP client's errors have no common base
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ShardplanError(
            f"{model_id} is not a file, and the Hugging Face Hub gave no config.json ({reason});"
            " check the id, log in with `hf auth login` if it is gated, or give the file"
        ) from error
