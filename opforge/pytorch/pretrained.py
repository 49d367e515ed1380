"""Load a Hugging Face folder. None of its code is run, and no pickle is read."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from opforge.errors import InputError
from opforge.pytorch.calls import cause_of

IN_PYTHON = "load it in Python, and call client.convert(module, example_inputs)"
IF_TRUSTED = f"if you trust it, {IN_PYTHON}"


def refusal(folder: Path, problem: str) -> InputError:
    return InputError("bad_model", f'the folder "{folder}" {problem}')


def load(folder: Path) -> Any:
    """In float32, which holds the weights of any narrower float exactly."""
    config = json.loads((folder / "config.json").read_bytes())
    if not any(folder.glob("*.safetensors")):
        raise refusal(folder, f"has its weights only as a pickle, which is never loaded; {IF_TRUSTED}")
    if config.get("quantization_config"):
        raise refusal(folder, "holds a quantised model, which PyTorch cannot export; give the float one")
    kind = _model_class(folder, config)
    # A config could name an attention kernel, which transformers would download and run.
    attention = "sdpa" if getattr(kind, "_supports_sdpa", False) else "eager"
    safely = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
    try:
        model, report = kind.from_pretrained(
            str(folder), dtype=torch.float32, attn_implementation=attention, output_loading_info=True, **safely
        )
    except Exception as error:
        raise refusal(folder, f"cannot be loaded by transformers: {cause_of(error)}") from error
    if missing := sorted(report["missing_keys"]):
        problem = f'lacks weights of {type(model).__name__}, such as "{missing[0]}", which would be random'
        raise refusal(folder, f'{problem}; check the download, and "architectures" in config.json')
    return model


def _model_class(folder: Path, config: dict[str, Any]) -> Any:
    if "model_type" not in config:
        return transformers.TimmWrapperForImageClassification
    names = config.get("architectures")
    name = str(names[0]) if names and isinstance(names, list) else None
    if name is None and "auto_map" not in config:
        return transformers.AutoModel
    kind = getattr(transformers, name or "", None)
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    if "auto_map" in config:
        raise refusal(folder, f"needs its own code, which is never run; {IF_TRUSTED}")
    problem = f"holds a {name}, which transformers {transformers.__version__} lacks"
    raise refusal(folder, f"{problem}; upgrade transformers, or {IN_PYTHON}")
