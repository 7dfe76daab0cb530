"""Finding an adapter's file and opening it for a model."""

import re

from components.errors import RequestError
from components.h3.config import TransformerConfig
from components.weights.adapters.adapter import Adapter, recipe_for, resolve_adapter
from components.weights.adapters.settings import AdapterLayer
from components.weights.sources.addresses import locate
from components.weights.sources.catalog import released_adapter
from components.weights.sources.location import Location


def open_adapter(settings: AdapterLayer, base: TransformerConfig, offline: bool) -> Adapter:
    """With `offline`, a released adapter that is not yet downloaded is described from the catalog."""
    file = _single_file(locate(settings.path or "", "adapter.path"))
    for_references = re.search(r"ref2va?(?![a-z])", file.name.lower()) or file.parent.name.lower() == "ref2va"
    if for_references and "fl2v" not in file.name.lower():
        raise RequestError(
            f"{file} is for the Ref2VA transformer, going by its name, and that is not supported. Use its fl2v "
            "counterpart. If it suits both, rename it with both fl2v and ref2v in the name."
        )
    if offline and not file.is_downloaded() and (released := released_adapter(file)):
        return Adapter(file, released.size, settings, recipe_for(file, {}, settings), released.gated)
    return resolve_adapter(file, file.header(), settings, base)


def _single_file(location: Location) -> Location:
    if location.is_file():
        return location
    if (location / "adapter_model.safetensors").is_downloaded():
        return location / "adapter_model.safetensors"
    files = location.safetensors_files()
    if len(files) != 1:
        found = ", ".join(file.name for file in files[:6]) or "none"
        raise RequestError(f"{location} must hold exactly one safetensors file (found: {found}). Name the file itself.")
    return files[0]
