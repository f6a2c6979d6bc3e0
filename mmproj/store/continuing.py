"""Whether a job may go on with a store: its embeddings must be those that the store already holds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmproj.errors import StoreError
from mmproj.store.manifest import Manifest
from mmproj.store.survey import usable_index


def continued(found: Manifest, wanted: Manifest, folder: Path, options: Mapping[str, str]) -> Manifest:
    """The manifest to go on with. `options` has the keyword of `load` for each setting that one can change."""
    if found.version > 1 and not _differences(found, wanted, options):
        return found
    index = usable_index(folder, found)
    held, is_whole = index.modalities(), index.shards().keys() >= found.shards.keys()
    index.close()
    if not held and is_whole:  # nothing but failures, as a mistyped input leaves
        return replace(found, **{name: value for name, value in wanted.owner.items() if name != "id"})
    if found.version == 1:
        found = replace(found, settings=_settings_of_format_1(found.settings, wanted.settings, held))
    check_same(found, wanted, folder, options)
    return found


def check_same(found: Manifest, wanted: Manifest, folder: Path, options: Mapping[str, str]) -> None:
    """The name and revision may differ, if the weights and all that is done with them do not."""
    if differences := _differences(found, wanted, options):
        raise StoreError(f"{folder} holds other embeddings: {'; '.join(differences[:4])}. Or use another folder")


def _differences(found: Manifest, wanted: Manifest, options: Mapping[str, str]) -> list[str]:
    there, here = ({"storage": each.storage, **each.settings} for each in (found, wanted))
    keywords = {**{key: key for key in ("storage", "dtype", "features")}, **options}
    differences = [
        f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
        + f" (pass {keywords.get(key)}={there.get(key)!r} to go on with it)" * (key in keywords and key in there)
        for key in there | here
        if there.get(key) != here.get(key)
    ]
    if found.fingerprint == wanted.fingerprint:
        return differences
    made_by = f"{found.model} ({found.fingerprint})"
    return [f"it was made with the weights of {made_by}, not {wanted.model} ({wanted.fingerprint})"]


def _settings_of_format_1(old: Mapping[str, Any], new: Mapping[str, Any], held: set[str]) -> dict[str, Any]:
    """What release 0.1.0 recorded, in today's terms. Two defaults have changed since."""
    settings = dict(old)
    if "audio.trim_padding" in new:  # it always trimmed, as features still are
        settings["audio.trim_padding"] = new["audio.trim_padding"] or not old["features"]
    if settings.get("video.do_sample_frames") and "video.do_sample_frames" not in new:
        del settings["video.do_sample_frames"]
    if "video" not in held:
        settings = {key: value for key, value in settings.items() if not key.startswith("video.")}
        settings |= {key: value for key, value in new.items() if key.startswith("video.")}
    return settings
