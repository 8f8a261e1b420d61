"""A model's files: where they are, its configuration and its weights."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import huggingface_hub
import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ember.errors import InputError

DEMO = "demo"
T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0)]
Scale = Annotated[float, msgspec.Meta(gt=0)]
RopeType = Literal["default", "linear", "llama3"]


class Rope(msgspec.Struct):
    """How positions become angles. Older checkpoints say `type` for `rope_type`."""

    rope_type: RopeType | None = None
    type: RopeType = "default"
    rope_theta: Scale | None = None
    factor: Scale = 1.0
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0
    original_max_position_embeddings: Size = 8192


class Config(msgspec.Struct):
    """What ember reads from config.json. An absent key has the value that transformers gives it."""

    model_type: Literal["llama"]
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Scale = 1e-6
    rope_theta: Scale = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    quantization_config: None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Ending(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def locate(model: str) -> Path:
    """Return a model's folder, after downloading it if `model` is a Hugging Face name."""
    if Path(model).is_dir():
        return Path(model)
    if model == DEMO:
        return _write_demo()
    try:
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{model} is no folder, and could not be fetched from Hugging Face: {cause}\n"
            "  Check the name and the network. A gated model needs HF_TOKEN."
        ) from error


def read_json(path: Path, schema: type[T]) -> T:
    """Read and validate one of a model's JSON files."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=schema)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"cannot use {path}: {error}\n"
            "  ember runs unquantised Llama-architecture models in Hugging Face's format."
        ) from error


def end_tokens(folder: Path) -> frozenset[int]:
    """Return the tokens with which the model ends its answer."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.exists() and (ids := read_json(path, _Ending).eos_token_id) is not None:
            return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()


def _write_demo() -> Path:
    """Write a Llama of one layer with random weights, whose tokens are bytes. It answers noise."""
    from safetensors.torch import save_file

    folder, width = Path(tempfile.mkdtemp(prefix="ember-demo-")), 64
    atexit.register(shutil.rmtree, folder)
    config = Config("llama", 256, width, width, 1, 4, max_position_embeddings=256)
    (folder / "config.json").write_bytes(msgspec.json.encode(config))
    (folder / "tokenizer.json").write_bytes(msgspec.json.encode(_byte_tokenizer()))
    (folder / "chat_template.jinja").write_text("{{ messages | join(' ', 'content') }}")

    layer, seeded = "model.layers.0", torch.Generator().manual_seed(0)
    rows = {f"{layer}.self_attn.{part}_proj": width for part in "qkvo"}
    rows |= {f"{layer}.mlp.{part}_proj": width for part in ("gate", "up", "down")}
    rows |= dict.fromkeys(("model.embed_tokens", "lm_head"), config.vocab_size)
    weights = {name: torch.randn(n, width, generator=seeded) / 8 for name, n in rows.items()}
    for name in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        weights[name] = torch.ones(width)
    save_file({f"{n}.weight": each for n, each in weights.items()}, folder / "model.safetensors")
    return folder


def _byte_tokenizer() -> dict[str, object]:
    """A tokenizer.json with a token for each byte."""
    # The format writes a printable byte as itself, and the others as the letters from U+0100 on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    letters = [*printable, *range(0x100, 0x200 - len(printable))]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    model = {"type": "BPE", "vocab": {chr(c): n for n, c in enumerate(letters)}, "merges": []}
    parts = {"pre_tokenizer": level, "model": model, "decoder": level}
    return {"version": "1.0", "added_tokens": [], **parts}


class Weights:
    """The tensors in a folder's safetensors files, read when they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / "model.safetensors.index.json"
        names = {"model.safetensors"}
        if index.exists():
            names = set(read_json(index, _Index).weight_map.values())
        self._files = {}
        for name in names:
            try:
                file = safe_open(folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"cannot read {folder / name}: {error}\n"
                    "  Download the model again, or convert its weights to safetensors."
                ) from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def read(self, name: str, *shape: int) -> Tensor:
        """Return a tensor, which must have the shape that the configuration implies."""
        tensor = self._files[name].get_tensor(name) if name in self._files else None
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
            raise InputError(
                f"{self._folder}: {name} {found}, but config.json implies {shape}\n"
                "  Use the configuration and the weights of one and the same model."
            )
        return tensor
