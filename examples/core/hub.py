"""Files of a published model."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from core.errors import UserError

GPT2 = "openai-community/gpt2"


def fetch(model: str, name: str) -> Path:
    """The file `name` of `model`, which is a repository on the Hugging Face Hub or a folder laid out like one."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise UserError(f"{path} is missing", f"Copy it from {GPT2}")
        return path
    try:
        cached = try_to_load_from_cache(
            model, name
        )  # asked first, since a node that is offline retries for a long time
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, name))
    except Exception as error:  # the library passes on its HTTP client's errors, and has changed clients
        raise UserError(
            f"cannot fetch {name} of {model} ({type(error).__name__})",
            "Check the name and the network, or give a folder that holds the model's files",
        ) from error
