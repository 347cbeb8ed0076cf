"""Prepare a model on the meta device to receive a quantized checkpoint."""

from collections.abc import Callable, Sequence
from functools import partial

from transformers import PreTrainedModel

from ...checkpoint import checksums, limits
from ...checkpoint.assets import Assets, read_assets
from ...checkpoint.files import read_shards
from ...checkpoint.location import ModelLocation
from ...config import SavedConfig
from ...format.layer_spec import parse_layer_specs
from ...format.table_spec import HEAD, parse_table_specs
from . import placeholders, tables
from .header_checks import check_headers
from .inventory import has_processor


def prepare_model(model: PreTrainedModel, config: SavedConfig, files: Sequence[str]) -> None:
    if not files:
        raise ValueError("a CoS-VQ checkpoint must be loaded from its safetensors files")
    parse_layer_specs(config.layers)  # validates the specs before their names are read
    _check_input_groups(config)
    specs_checksum = checksums.hash_specs(config)  # as stored, before any name changes
    placeholders.strip_layer_prefix(model, config)
    specs = parse_layer_specs(config.layers)
    placeholders.insert_placeholders(model, specs)
    tables.insert_placeholders(model, parse_table_specs(config.tables))
    if model.get_output_embeddings() is None:  # a later save must not list the absent head's table
        config.tables = {role: table for role, table in config.tables.items() if role != HEAD}
    stored = read_shards(files)
    check_headers(model, stored)
    limits.check_routing(model, specs.values())
    limits.check_computed_buffers(model)
    checksums.verify_files(files, specs_checksum)
    tables.untie_stored_weights(model, stored)


def bind_assets(model: PreTrainedModel, location: ModelLocation | None) -> Callable[[], Assets]:
    """Return a function that gives the assets of the checkpoint at `location`, for saving the model again."""
    if location is None:
        return Assets
    read = partial(_read_checkpoint_assets, location, has_processor(model))
    # A Hub commit never changes, but a directory may be overwritten or removed before the model is saved.
    return read if location.repo_id else partial(Assets, read().files)


def _read_checkpoint_assets(location: ModelLocation, with_processor: bool) -> Assets:
    return Assets(read_assets(location, with_tokenizer=True, with_processor=with_processor))


def _check_input_groups(config: SavedConfig) -> None:
    for group in config.input_groups:
        if not isinstance(group, list) or not all(
            isinstance(name, str) and name in config.layers for name in group
        ):
            raise ValueError(f"input_groups must hold lists of quantized layers' names, got {group!r:.80}")
