"""Publishable metadata of the source model: its Hub id and its licence, but never a local path."""

import logging
from dataclasses import replace
from typing import Any
from urllib.parse import urljoin

from huggingface_hub import ModelCard
from huggingface_hub.constants import REPOCARD_NAME

from ..checkpoint.location import ModelLocation
from ..runtime.terminal import get_first_line

logger = logging.getLogger(__name__)

HUB_URL = "https://huggingface.co"  # not the client's endpoint, which may be the user's own mirror
INHERITED_KEYS = ("license", "license_name", "license_link", "language")


def describe_origin(location: ModelLocation | None) -> dict[str, Any]:
    """Return the `base_model` entry of the saved config for a source at `location`."""
    if location is None:
        return {}
    if location.repo_id is None:
        return _read_inherited_metadata(location, None)
    origin = {"id": location.repo_id, "revision": location.root.name}
    if location.subfolder:
        origin["subfolder"] = location.subfolder
    files_url = f"{HUB_URL}/{location.repo_id}/blob/{location.root.name}/"
    return origin | _read_inherited_metadata(location, files_url)


def _read_inherited_metadata(location: ModelLocation, files_url: str | None) -> dict[str, Any]:
    try:
        path = replace(location, subfolder="").fetch_file(REPOCARD_NAME)
        data = ModelCard.load(path, ignore_metadata_errors=True).data
    except Exception as error:  # an absent, unreachable or malformed card must not abort the run
        if files_url:
            logger.warning("The card will name no licence: %s", get_first_line(error))
        return {}
    inherited = {key: data.get(key) for key in INHERITED_KEYS if _is_text(data.get(key))}
    # A link such as "LICENSE" is relative to the original's repository.
    link = inherited.pop("license_link", None)
    if isinstance(link, str) and (files_url or link.startswith(("https://", "http://"))):
        inherited["license_link"] = urljoin(files_url or "", link)
    return inherited


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
