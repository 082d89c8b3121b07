"""A config from the Hugging Face Hub, with any quantisation config. No weights are fetched."""

import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from shardplan import files
from shardplan.errors import ShardplanError, warn
from shardplan.extras import require
from shardplan.importers.huggingface.checkpoint import MODELOPT_FILE, with_modelopt_file


def is_model_id(text: str) -> bool:
    """Say whether it is like `owner/name`. If `owner` is a folder here, it is a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", text)
    return match is not None and not Path(match[1]).exists()


def fetch_config(model_id: str) -> dict[str, Any]:
    """Fetch a model's `config.json` through huggingface_hub's cache."""
    hub = require("huggingface_hub", "hub", f"{model_id} is not a file, and fetching it")
    try:
        path = hub.hf_hub_download(model_id, "config.json")
    except Exception as error:  # its HTTP client's errors have no common base
        raise ShardplanError(_why_not_fetched(model_id, error)) from error
    config = files.read_json_object(path)
    try:
        beside = hub.hf_hub_download(model_id, MODELOPT_FILE)
    except Exception as error:
        if not _is_not_found(error):  # most repositories have no such file
            warn(
                f"the Hub didn't say whether {model_id} has an {MODELOPT_FILE}, so any"
                " quantisation in one is not counted; to be sure, give the model's folder"
            )
        return config
    return with_modelopt_file(config, beside)


def _why_not_fetched(model_id: str, error: Exception) -> str:
    """To a caller who isn't logged in, the Hub answers alike for missing and private models."""
    kinds = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
    if "GatedRepoError" in kinds:
        return (
            f"{model_id} is gated; accept its terms at https://huggingface.co/{model_id} and log"
            " in with `hf auth login`, or give its config.json"
        )
    if "RemoteEntryNotFoundError" in kinds:
        return (
            f"{model_id} has no config.json; for adapters or a GGUF file, give the id of the model"
            " that they were made from"
        )
    if "RepositoryNotFoundError" in kinds or _is_not_found(error):
        return (
            f"{model_id} is not a file, and the Hugging Face Hub has no such model; check the id,"
            " or if it is private, log in with `hf auth login`"
        )
    reason = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0]
    return (
        f"{model_id} is not a file, and the Hugging Face Hub didn't give its config.json"
        f" ({reason}); check the network and any proxy or mirror, or give the file"
    )


def _is_not_found(error: Exception) -> bool:
    """A mirror's 404 arrives as the cause of another error."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(each, "status_code", None) == HTTPStatus.NOT_FOUND for each in responses)
