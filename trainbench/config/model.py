"""A benchmark that names a Transformers `model` in place of a workload.

The model's config is read here, on the login node, and becomes part of the benchmark. So the plan
holds all that the nodes need, and the benchmark's identity follows the config's content.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from trainbench.config.folders import read_text
from trainbench.config.launcher import Text
from trainbench.config.secrets import refuse_secrets_in_source
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import expanded
from trainbench.core.importing import TARGET
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact

WORKLOAD = "trainbench.workloads.causal_lm.CausalLM"
BYTES = "bytes"  # the tokenizer whose tokens are the text's bytes
DEFAULT_SEQUENCE = 2048
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
# These keys describe a checkpoint or its use in inference, and not the model that is trained.
DROPPED_KEYS = {
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "quantization_config"),
    *("use_cache", "task_specific_params", "attn_implementation", "_attn_implementation"),
}
REMOTE_CLASSES = ("AutoConfig", "AutoModelForCausalLM")
RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\w+))", re.MULTILINE)
# The options of the built-in language workloads, each with the names that configs have for it.
SHAPE_KEYS = {
    "vocabulary": ("vocab_size",),
    "hidden": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "positions": ("max_position_embeddings", "n_positions", "max_seq_len"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_ffn": ("moe_intermediate_size",),
}
MAIN_SIZES = ("vocabulary", "hidden", "layers", "heads")
MISSPELLING_SIMILARITY = 0.8

Attention = Literal["sdpa", "flex_attention", "eager"]


class ModelKeys(Frozen):
    """The keys of a benchmark's file from which its `workload` and `data` are derived."""

    model: Text | None = Field(
        None, description="A causal language model's `config.json`, its folder or its Hub name."
    )
    seq_len: int | None = Field(
        None, ge=2, description="The sequence length: for a `model`, 2,048 or its limit if lower."
    )
    text: Text | None = Field(None, description="A UTF-8 text file, or a folder of them.")
    tokenizer: Text | None = Field(
        None, description="A `tokenizer.json`, folder, Hub name or `bytes`, if not the model's."
    )
    eval_sequences: PositiveInt = Field(64, description="The sequences held out for evaluation.")
    attention: Attention | None = Field(
        None, description="The attention implementation, by default SDPA wherever it is exact."
    )
    trust_remote_code: bool = Field(False, description="Run the Python that the model brings.")


@dataclass(frozen=True)
class Repository:
    """Where a model's or a tokenizer's files are: in a folder, or on the Hugging Face Hub."""

    key: str
    given: str
    base: Path

    @property
    def path(self) -> Path:
        return (self.base / expanded(self.given)).absolute()

    def main_file(self, name: str) -> Path:
        """The file that the user named, or else the one of this name in the repository."""
        return self.path if self.path.is_file() else self.file(name)

    def file(self, name: str) -> Path:
        if self.path.exists():
            folder = self.path if self.path.is_dir() else self.path.parent
            if not (folder / name).is_file():
                raise BadInput(f"The {self.key}'s folder {folder} has no {name}.")
            return folder / name
        if self.given.endswith(".json") or not (hub := HUB_NAME.fullmatch(self.given)):
            raise BadInput(f"The {self.key} {self.path} does not exist.")
        return _download(self.key, hub["repository"], hub["revision"], name)


def expand_model_keys(
    benchmark: dict[str, Any], keys: ModelKeys, folder: Path, overridden: Collection[str]
) -> None:
    """Derive the benchmark's workload and data. Paths in its file start from `folder`."""

    def repository(key: str) -> Repository:
        base = Path() if f"benchmark.{key}" in overridden else folder
        return Repository(key, getattr(keys, key), base)

    if not keys.model:
        _set_sequence_length(benchmark, keys)
        return
    if benchmark.get("workload") or benchmark.get("command"):
        raise BadInput(
            f"The benchmark {benchmark.get('name')} has a workload of its own, so it takes no "
            "model. Choose either a benchmark or a model."
        )
    model = repository("model")
    config = _read_config(model.main_file("config.json"))
    sizes = _sizes(config)
    sequence = keys.seq_len or min(sizes.get("positions", DEFAULT_SEQUENCE), DEFAULT_SEQUENCE)
    workload = {TARGET: WORKLOAD, "config": config, "sequence": sequence}
    workload |= keys.model_dump(include={"eval_sequences", "attention"}, exclude_none=True)
    if keys.trust_remote_code:
        workload["code"] = _remote_code(config, model)
    if keys.text:
        from trainbench.config.text import text_data

        tokenizer = None
        if not keys.tokenizer:
            tokenizer = _own_tokenizer(model)
        elif keys.tokenizer != BYTES:
            tokenizer = repository("tokenizer").main_file("tokenizer.json")
        benchmark["data"] = text_data(repository("text").path, tokenizer)
        workload["tokenized"] = tokenizer is not None
    elif keys.tokenizer:
        raise BadInput("benchmark.tokenizer needs a benchmark.text to tokenise.")
    benchmark["workload"] = workload
    benchmark.setdefault("name", _name_of(model, config))


def shape_of(workload: dict[str, Any]) -> dict[str, Any]:
    """A workload's options. Those of a `model` get the names of the built-in language models.

    What a config leaves to Transformers' defaults is missing or guessed. To fill it in first, use
    `as_built` in series/built_model.py.
    """
    if workload[TARGET] != WORKLOAD:
        return workload
    config, sizes = workload["config"], _sizes(workload["config"])
    # Gated MLPs use SiLU, except in Gemma's family.
    text = _text_part(config)
    gated = text.get("hidden_act") in ("silu", "swish") or "gemma" in config["model_type"]
    if "hidden" in sizes:
        sizes.setdefault("ffn", 4 * sizes["hidden"])
    # Older configs leave this key out when it is true.
    tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
    return sizes | {"tied": tied, "gated": gated, "sequence": workload["sequence"]}


def refuse_misspelt_sizes(
    config: dict[str, Any], built: Mapping[str, Any], aliases: Mapping[str, str]
) -> None:
    """Transformers accepts any key, so a misspelt size would silently get its default.

    `built` has the value of each key that the model's class knows, and `aliases` its other names.
    """
    stated = {aliases.get(key, key): value for key, value in _text_part(config).items()}
    has_parts = any(key.endswith("_config") for key in config)  # as a multimodal model does
    unknown = [key for key, value in stated.items() if key not in built and type(value) is int]
    for option, names in SHAPE_KEYS.items():
        size = next((name for name in names if name in built), None)
        if not size or size in stated:
            continue
        # Published configs have obsolete keys too, so most sizes need a key that resembles them.
        # If a size is missing that published configs always state, any unknown key is suspect.
        is_usually_stated = option in MAIN_SIZES and not has_parts
        similarity = 0 if is_usually_stated else MISSPELLING_SIMILARITY
        suspects = [key for key in unknown if key in names]
        suspects = suspects or get_close_matches(size, unknown, n=1, cutoff=similarity)
        if suspects and stated[suspects[0]] != built[size]:
            raise BadInput(
                f"A {config['model_type']} config has no key {suspects[0]}, and {size} is missing, "
                f"so it would get Transformers' default. Correct the key, or state {size}."
            )


def _own_tokenizer(model: Repository) -> Path:
    try:
        return model.file("tokenizer.json")
    except BadInput as error:
        raise BadInput(
            f"{error} Set `tokenizer:` in the benchmark's file to a tokenizer.json, a folder or a "
            "Hub name, or to `bytes` to train on the text's bytes."
        ) from error


def _set_sequence_length(benchmark: dict[str, Any], keys: ModelKeys) -> None:
    if others := keys.model_fields_set - {"seq_len", "model"}:
        raise BadInput(f"benchmark.{min(others)} works only together with benchmark.model.")
    if keys.seq_len:
        workload = benchmark.get("workload")
        if not isinstance(workload, dict) or "sequence" not in workload:
            raise BadInput(f"{benchmark.get('name')} has no sequence length for seq_len to set.")
        workload["sequence"] = keys.seq_len


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # A plan is strict JSON, so infinity is kept in the form that Transformers also uses.
        config = json.loads(read_text(path), parse_constant=lambda name: {"__float__": name})
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The model's config {path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} is not a Transformers config: it has no model_type.")
    if config.get("is_encoder_decoder"):
        raise BadInput(
            f"{config['model_type']} is an encoder-decoder model, and only a causal language "
            "model can be named as the model. For others, write a workload."
        )
    # Transformers builds a model with these mistakes, which then fails in its first step.
    sizes = _sizes(config)
    if sizes.get("heads", 0) % sizes.get("kv_heads", 1):
        raise BadInput(f"In {path}, num_key_value_heads must divide num_attention_heads.")
    if sizes.get("top_k", 0) > sizes.get("experts", math.inf):
        raise BadInput(f"In {path}, num_experts_per_tok exceeds the number of experts.")
    return _without_dropped_keys(config)


def _without_dropped_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_dropped_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in DROPPED_KEYS
    }


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    text = _text_part(config)
    return {
        option: text[name]
        for option, names in SHAPE_KEYS.items()
        for name in reversed(names)
        if type(text.get(name)) is int and text[name] > 0
    }


def _name_of(model: Repository, config: dict[str, Any]) -> str:
    name = model.given.partition("@")[0].rpartition("/")[2]
    if model.path.exists():
        name = model.path.stem if model.path.is_file() else model.path.resolve().name
    name = config["model_type"] if name == "config" else name
    return re.sub(r"[^\w.+-]+", "_", name).lstrip(".+-")[:100] or "model"


def _remote_code(config: dict[str, Any], model: Repository) -> dict[str, str]:
    """The Python files that the config's `auto_map` leads to. It is changed to name only those."""
    references = config.get("auto_map")
    if not isinstance(references, dict):
        return {}
    code, config["auto_map"] = {}, {}
    for auto_class in filter(references.__contains__, REMOTE_CLASSES):
        other, _, reference = str(references[auto_class]).rpartition("--")
        if not re.fullmatch(r"\w+\.\w+", reference):
            raise BadInput(f"The model's auto_map has {reference!r}, which is not module.Class.")
        config["auto_map"][auto_class] = reference
        holder = Repository(model.key, other, model.base) if other else model
        modules = [reference.partition(".")[0]]
        for module in modules:  # the list grows as imports are found
            if (name := f"{module}.py") not in code:
                code[name] = read_text(path := holder.file(name))
                refuse_secrets_in_source(code[name], path)
                modules += map("".join, RELATIVE_IMPORT.findall(code[name]))
    return code


@cache  # a study composes a config for each of its points
def _download(key: str, repository: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.GatedRepoError as error:
        raise BadInput(
            f"The {key} {repository} is gated. Accept its licence on the Hub and run "
            f"`hf auth login`, or name a copy of its {name}."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise BadInput(f"The Hub has no {name} for the {key} {repository}.") from error
    except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise BadInput(
                f"The {key} {repository}{f'@{revision}' if revision else ''} is not a file, a "
                "folder or a name on the Hugging Face Hub. If it is private, run `hf auth login`."
            ) from error
        reason = str(cause or error).strip().partition("\n")[0].rstrip(".")
        raise InfrastructureError(
            redact(
                f"Could not download {name} of {repository}: {reason}. Without internet, copy "
                f"that file here and give its path as the {key}."
            )
        ) from None  # a traceback of the cause could show a proxy's password
