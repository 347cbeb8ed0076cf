"""Seeded mutations of a checkpoint's files. Each returns its expected effect and a description.

This module does not import the package: the expected effects follow from docs/format.md.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

CONFIG, INDEX = "config.json", "model.safetensors.index.json"

# The expected effect of a mutation.
HARMLESS = "harmless"  # both readers must accept it, and the logits must not change
MAYBE_VALID = "may be valid"  # it may be refused; if it is not, the model must run
NEW_VALUES = "other finite values"  # it must load and run, though the logits may overflow
CORRUPT = "corrupt"  # `from_pretrained` must refuse it
CORRUPT_HEADER = "corrupt header"  # so must `inspect`, which reads neither values nor the architecture

EDGE_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 7, 17, 1 << 24, 1 << 31, 1 << 63, 10**400),
    *(0.5, 1e308, math.inf, math.nan, "", "x", "../x", "\ud800", "{0}", [], [0, 1 << 63], {}, {"x": 1}),
    json.loads("[" * 600 + "]" * 600),
]
ITEM_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F16": 2, "BF16": 2, "I16": 2, "F32": 4, "I32": 4, "F64": 8}
FLOAT_DTYPES = {"F16": np.float16, "F32": np.float32}
SIZE_KEYS = {"hidden_size", "intermediate_size", "vocab_size", "head_dim", "num_local_experts"}
SIZE_KEYS |= {"num_hidden_layers", "num_attention_heads", "num_key_value_heads"}
ROTATIONS = {odd << power for odd in range(1, 16, 2) for power in range(11)}


class StoredTensor(NamedTuple):
    file: str
    dtype: str
    shape: list[int]
    data: bytes


class Checkpoint:
    """A mutation edits either the parsed parts, or `files` after `serialize`."""

    def __init__(self, directory: Path) -> None:
        self.config = json.loads((directory / CONFIG).read_bytes())
        self.is_sharded = (directory / INDEX).exists()
        self.files: dict[str, bytes] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for file in sorted(directory.glob("*.safetensors")):
            header, data = parse_safetensors(file.read_bytes())
            for key, entry in sorted(header.items()):
                content = data[slice(*entry["data_offsets"])]
                self.tensors[key] = StoredTensor(file.name, entry["dtype"], entry["shape"], content)
        self.shards = sorted({tensor.file for tensor in self.tensors.values()})

    def serialize(self) -> dict[str, bytes]:
        self.files = {CONFIG: json.dumps(self.config).encode()}
        for shard in self.shards:
            self.files[shard] = serialize_tensors(
                {key: tensor for key, tensor in self.tensors.items() if tensor.file == shard}
            )
        if self.is_sharded:
            weight_map = {key: tensor.file for key, tensor in self.tensors.items()}
            self.files[INDEX] = json.dumps({"metadata": {}, "weight_map": weight_map}).encode()
        return self.files

    def write(self, directory: Path) -> None:
        directory.mkdir()
        for name, content in (self.files or self.serialize()).items():
            (directory / name).write_bytes(content)


def parse_safetensors(content: bytes) -> tuple[dict[str, Any], bytes]:
    end = 8 + int.from_bytes(content[:8], "little")
    header = {key: entry for key, entry in json.loads(content[8:end]).items() if key != "__metadata__"}
    return header, content[end:]


def join_safetensors(header: dict[str, Any], data: bytes) -> bytes:
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    return len(text).to_bytes(8, "little") + text + data


def serialize_tensors(tensors: dict[str, StoredTensor]) -> bytes:
    header, data = {}, b""
    for key, (_, dtype, shape, content) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data + content)]}
        data += content
    return join_safetensors(header, data)


def mutate_entry(rng: Random, parent: dict[str, Any], key: str) -> tuple[Any, str]:
    """Delete or replace `parent[key]`. Return the new value (`...` if deleted) and a description."""
    old = parent[key]
    nearby_values = [old - 1, old + 1, old * 2, old // 2] * 3 if type(old) is int else []
    new = rng.choice([value for value in [..., ..., *EDGE_VALUES, *nearby_values] if value != old])
    if new is ...:
        del parent[key]
    else:
        parent[key] = new
    return new, f"{key} = {new!a:.30}"


def iterate_entries(parent: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in parent.items():
        if key not in ("quantization_config", "layers", "tables"):
            yield parent, key
            yield from iterate_entries(value) if isinstance(value, dict) else ()


def mutate_model_config(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    parent, key = rng.choice(list(iterate_entries(checkpoint.config)))
    new, description = mutate_entry(rng, parent, key)
    return (
        CORRUPT if key in SIZE_KEYS and new and new is not ... else MAYBE_VALID,
        description,
    )  # else a default applies


def mutate_quantization_config(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    config = checkpoint.config["quantization_config"]
    required = [
        (checkpoint.config, "quantization_config"),
        (config, "quant_method"),
        (config, "format_version"),
    ]
    required += [(config, key) for key in ("layers", "tables") if config.get(key)]
    is_required = rng.random() < 0.25
    parent, key = rng.choice(required if is_required else [*iterate_entries(config)])
    new, description = mutate_entry(rng, parent, key)
    is_later_version = key == "format_version" and new == 2  # version 2 includes version 1
    return CORRUPT_HEADER if is_required and not is_later_version else MAYBE_VALID, description


def mutate_layer_spec(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    config = checkpoint.config["quantization_config"]
    specs = config["tables" if config.get("tables") and rng.random() < 0.3 else "layers"]
    name = rng.choice(list(specs))
    match rng.choice([*specs[name], "entry", "name", "extra"]):
        case "entry":
            return CORRUPT_HEADER, mutate_entry(rng, specs, name)[1]
        case "name":
            specs[name + "x"] = specs.pop(name)
            return CORRUPT, f"{name} renamed"
        case "extra":
            specs[name]["x"] = 1
            return CORRUPT_HEADER, f"{name} has another field"
        case field:
            new, description = mutate_entry(rng, specs[name], field)
    is_valid_integer = type(new) is int and 1 <= new <= 1 << 24
    may_be_valid = {
        "error": new is None or (type(new) in (int, float) and new >= 0),
        "rotation": is_valid_integer and new in ROTATIONS,
        "group_size": is_valid_integer or new is None,
    }
    fits_headers = is_valid_integer and field in ("rows", "columns")  # padding may hide it
    return MAYBE_VALID if may_be_valid.get(
        field
    ) else CORRUPT if fits_headers else CORRUPT_HEADER, f"{name}.{description}"


def mutate_tensor(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    """Drop, rename, reshape, resize, retype or add a tensor. The files stay well formed."""
    tensors = checkpoint.tensors
    key = rng.choice(list(tensors))
    old, action = tensors[key], rng.choice(["drop", "rename", "reshape", "resize", "retype", "add"])
    effect = CORRUPT_HEADER if old.dtype == "U8" or "cosvq_" in key else CORRUPT
    if action == "add":
        layer = rng.choice([name for name in tensors if name.endswith("cosvq_scales")]).rpartition(".")[0]
        key, effect = rng.choice([(f"{layer}.bias", CORRUPT), (f"{layer}x.cosvq_scales", CORRUPT_HEADER)])
        tensors[key] = StoredTensor(old.file, "F16", [64], bytes(128))
    elif action in ("drop", "rename"):
        del tensors[key]
        if action == "rename":
            tensors[key + "x"] = old
        if checkpoint.config["tie_word_embeddings"] and old.shape[1:] == [0]:  # the tied tensor replaces it
            effect = MAYBE_VALID
    elif action == "reshape":
        tensors[key] = old._replace(shape=[1, *old.shape])
    else:
        dtype = rng.choice(sorted(ITEM_BYTES.keys() - {old.dtype})) if action == "retype" else old.dtype
        shape = [old.shape[0] + (action == "resize"), *old.shape[1:]]
        tensors[key] = StoredTensor(old.file, dtype, shape, bytes(math.prod(shape) * ITEM_BYTES[dtype]))
        if effect == CORRUPT and action == "retype" and "F" in dtype:  # dense floats are cast
            effect = MAYBE_VALID
    return effect, f"{action} {key}"


def mutate_values(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    key, old = rng.choice([item for item in checkpoint.tensors.items() if item[1].data])
    array = np.frombuffer(bytearray(old.data), FLOAT_DTYPES.get(old.dtype, np.uint8))
    index = rng.choice([slice(None), rng.randrange(len(array))])
    if old.dtype == "I8":  # levels
        array[index] = 127
        effect = CORRUPT if isinstance(index, slice) else MAYBE_VALID
    elif old.dtype == "U8":
        array[index], effect = rng.choice([0, 128, 255]), NEW_VALUES
    else:
        limits = np.finfo(array.dtype)
        array[index] = rng.choice(
            [0, limits.max, limits.min, limits.smallest_subnormal, np.nan, np.inf, -np.inf]
        )
        if rng.random() < 0.3:
            array = np.frombuffer(rng.randbytes(len(old.data)), array.dtype)
        effect = NEW_VALUES if np.isfinite(array).all() else CORRUPT
    checkpoint.tensors[key] = old._replace(data=array.tobytes())
    return effect, key


def mutate_header(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    files, key = checkpoint.serialize(), rng.choice(list(checkpoint.tensors))
    name, field = checkpoint.tensors[key].file, rng.choice(["dtype", "shape", "data_offsets", "end"])
    parsed, data = parse_safetensors(files[name])
    if field == "end":
        parsed[key]["data_offsets"][1] += rng.choice([-1, 1, 1 << 40])
        description = field
    else:
        description = mutate_entry(rng, parsed[key], field)[1]
    files[name] = join_safetensors(parsed, data)
    return CORRUPT if field == "shape" else CORRUPT_HEADER, f"{key}: {description}"


def mutate_bytes(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    files = checkpoint.serialize()
    name, action = (
        rng.choice(list(files)),
        rng.choice(["truncate", "append", "start", "flip", "flip", "delete"]),
    )
    content = bytearray(files.pop(name))
    if action == "truncate":
        del content[rng.randrange(len(content)) :]
    elif action == "append":
        content += b"x" * rng.randint(1, 64)
    elif action == "start":  # the length of a header, or the start of JSON
        content[:8] = rng.choice([0, 1, len(content), 1 << 40, (1 << 64) - 1]).to_bytes(8, "little")
    elif action == "flip":
        text_bytes = int.from_bytes(content[:8], "little") if name in checkpoint.shards else len(content)
        content[rng.randrange(text_bytes)] ^= 1 << rng.randrange(8)
    if action != "delete":
        files[name] = bytes(content)
    return MAYBE_VALID if action == "flip" else CORRUPT_HEADER, f"{action} {name}"


def mutate_shard_index(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    files, (key, stored) = checkpoint.serialize(), rng.choice(list(checkpoint.tensors.items()))
    index = json.loads(files[INDEX])
    other = rng.choice([shard for shard in checkpoint.shards if shard != stored.file])
    action = rng.choice(["entry", "map", "wrong_shard", "outside", "nonexistent", "duplicate"])
    if action in ("entry", "map"):
        action = mutate_entry(
            rng, *((index["weight_map"], key) if action == "entry" else (index, "weight_map"))
        )[1]
    elif action == "duplicate":
        files[other] = serialize_tensors(
            {
                name: tensor
                for name, tensor in checkpoint.tensors.items()
                if tensor.file == other or name == key
            }
        )
    else:
        file = f"../mutated/{stored.file}" if action == "outside" else other
        index["weight_map"][key + "x" * (action == "nonexistent")] = file
    files[INDEX] = json.dumps(index).encode()
    return CORRUPT_HEADER, f"{action} {key}"


def shuffle_order(rng: Random, checkpoint: Checkpoint) -> tuple[str, str]:
    """Shuffle the tensors and layer specs, which also leaves tensors at unaligned offsets."""
    for parent in (checkpoint.tensors, checkpoint.config["quantization_config"]["layers"]):
        for key in rng.sample(list(parent), len(parent)):
            parent[key] = parent.pop(key)
    return HARMLESS, "shuffled"


MUTATIONS = {
    mutate_model_config: 4,
    mutate_quantization_config: 3,
    mutate_layer_spec: 4,
    mutate_tensor: 4,
    mutate_values: 3,
    mutate_header: 2,
    mutate_bytes: 3,
    shuffle_order: 1,
}


def write_mutation(seed: str, originals: list[Path], directory: Path) -> tuple[Path, str, str]:
    """Write a mutated checkpoint to `directory`. Return its original, the effect and a description."""
    rng = Random(seed)
    original = rng.choice(originals)
    checkpoint = Checkpoint(original)
    weights = MUTATIONS | {mutate_shard_index: 8 * checkpoint.is_sharded}
    (mutation,) = rng.choices(list(weights), list(weights.values()))
    effect, description = mutation(rng, checkpoint)
    checkpoint.write(directory)
    return original, effect, f"{original.name}, {mutation.__name__}: {description}"
