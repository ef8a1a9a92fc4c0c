"""Finding a checkpoint and learning whether it can run, before torch is imported or weights are fetched."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

from tvc.core.errors import InputError, first_line

# `model_type` in config.json -> the class that knows the family.
FAMILIES = {
    "idefics3": "tvc.models.families.idefics3:Idefics3",
    "smolvlm": "tvc.models.families.idefics3:Idefics3",
    "qwen2_vl": "tvc.models.families.qwen2_vl:Qwen2VL",
    "qwen2_5_vl": "tvc.models.families.qwen2_vl:Qwen2VL",
    "qwen3_vl": "tvc.models.families.qwen3_vl:Qwen3VL",
    "qwen3_vl_moe": "tvc.models.families.qwen3_vl:Qwen3VL",
    "qwen3_5": "tvc.models.families.qwen3_vl:Qwen35",
    "qwen3_5_moe": "tvc.models.families.qwen3_vl:Qwen35",
    "glm4v": "tvc.models.families.glm4v:Glm4V",
    "glm4v_moe": "tvc.models.families.glm4v:Glm4V",
    "glm46v": "tvc.models.families.glm4v:Glm4V",
    "internvl": "tvc.models.families.internvl:InternVL",
    "gemma3": "tvc.models.families.gemma3:Gemma3",
    "gemma4": "tvc.models.families.gemma4:Gemma4",
}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_ADAPTER_FILE = "adapter_config.json"
_ABOUT_THE_RUN = ("settings.json", "summary.json")  # in a folder that `train` wrote
# Hashing all of a large model would take a minute, and training changes whole tensors.
_SAMPLES, _SAMPLE_BYTES = 4096, 16 * 1024
# A user's "never time out" would overflow the HTTP library's wait, which ends at 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    model_type: str
    revision: str | None  # the hub's commit; None for a local folder
    adapter: Path | None = None  # a PEFT adapter's folder, to be merged into these weights

    def identity(self) -> str:
        """Changes when the model does, but not when a local folder is moved."""
        if self.adapter:
            own = replace(self, folder=self.adapter, revision=None, adapter=None)
            return f"{own.identity()} on {replace(self, name='base', adapter=None).identity()}"
        if self.revision:
            return f"{self.name}@{self.revision}"
        digest = hashlib.sha256()
        files = {
            file
            for pattern in (*_SMALL_FILES, "*.safetensors", "adapter_model.bin")
            for file in self.folder.glob(pattern)
        }
        for file in sorted(files - {self.folder / name for name in _ABOUT_THE_RUN}):
            size = file.stat().st_size
            digest.update(f"{file.name} {size}".encode())
            with file.open("rb") as content:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    content.seek(offset)
                    digest.update(content.read(_SAMPLE_BYTES))
        return f"local@{digest.hexdigest()[:16]}"

    def fetch_weights(self, is_needed: Callable[[str], bool] = bool) -> list[Path]:
        """The files that hold any weight whose name is needed."""
        index, files = self.folder / "model.safetensors.index.json", ["model.safetensors"]
        if index.exists():
            files = sorted(
                {file for name, file in json.loads(index.read_bytes())["weight_map"].items() if is_needed(name)}
            )
        if (missing := [file for file in files if not (self.folder / file).exists()]) and self.revision:
            try:
                snapshot_download(self.name, revision=self.revision, allow_patterns=missing)
            except Exception as error:
                raise _unreachable(self.name, error) from error
        for file in files:
            self._refuse_quantised(self.folder / file, is_needed)
        return [self.folder / file for file in files]

    def _refuse_quantised(self, file: Path, is_needed: Callable[[str], bool]) -> None:
        """`transformers` would widen such weights without their scales. It also reports a damaged file."""
        with suppress(OSError, SafetensorError), safe_open(file, "numpy") as weights:
            for name in filter(is_needed, weights.keys()):
                if name.endswith("weight") and weights.get_slice(name).get_dtype() not in ("BF16", "F16", "F32", "F64"):
                    raise _quantised(self.name)


def find_checkpoint(name: str, runs_here: bool = True) -> Checkpoint:
    """A local folder, or a hub model with all but its weights downloaded. On a server it may be quantised.

    A hub id may end in @revision.
    """
    folder = Path(name).expanduser()
    if (folder / _ADAPTER_FILE).is_file() and not (folder / "config.json").exists():
        return _adapted(name, folder, runs_here)
    if folder.is_dir():
        return Checkpoint(name, folder, _model_type(name, folder / "config.json", runs_here), None)
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"Model {name!r} is not a folder; give a model's folder or its hub id.")
    name, _, revision = name.partition("@")
    try:
        config = Path(hf_hub_download(name, "config.json", revision=revision or None))
        model_type = _model_type(name, config, runs_here)
        with disable_progress_bars():
            snapshot_download(name, revision=config.parent.name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*")
    except InputError:
        raise
    except Exception as error:
        raise _unreachable(name, error) from error
    return Checkpoint(name, config.parent, model_type, config.parent.name)


def _adapted(name: str, folder: Path, runs_here: bool) -> Checkpoint:
    try:
        settings = json.loads((folder / _ADAPTER_FILE).read_bytes())
        base = "@".join(filter(None, (settings["base_model_name_or_path"], settings.get("revision"))))
        if not base or Path(base, _ADAPTER_FILE).is_file():
            raise ValueError("it names no whole model")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Adapter {name!r} has no usable {_ADAPTER_FILE} ({first_line(error)}); name its base model there."
        ) from error
    return replace(find_checkpoint(base, runs_here), adapter=folder)


def _unreachable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot fetch model {name!r} from the hub ({first_line(error).partition('. ')[0]}); "
        "check the name, your login and the network, or give a local folder."
    )


def _quantised(name: str) -> InputError:
    return InputError(
        f"Model {name!r} is quantised; run it on vLLM and give --base-url, "
        f"or use an unquantised checkpoint of {', '.join(FAMILIES)}."
    )


def _model_type(name: str, config_file: Path, runs_here: bool) -> str:
    try:
        config = json.loads(config_file.read_bytes())
        model_type = str(config["model_type"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Model {name!r} has no usable config.json ({first_line(error)}); give a transformers checkpoint."
        ) from error
    if model_type not in FAMILIES:
        hint = " (its `-hf` checkpoint is an internvl)" if model_type == "internvl_chat" else ""
        raise InputError(f"Model {name!r} is of family {model_type!r}{hint}; use one of {', '.join(FAMILIES)}.")
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    if runs_here and any(part.get(key) for part in parts for key in ("quantization_config", "quantization")):
        raise _quantised(name)
    return model_type
