"""Whether a job may go on with a store: its embeddings must be those that the store already holds."""

from collections.abc import Container, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mmproj import builders
from mmproj.encoding.frontend import FrontEnd
from mmproj.encoding.version1 import Version1, is_of_version_1
from mmproj.errors import StoreError
from mmproj.spec.config import Config, Modality
from mmproj.store.manifest import Manifest, Storage
from mmproj.store.survey import usable_index

_OF_THE_RUN = ("storage", "dtype", "features", "products")


class Maker(NamedTuple):
    """What a job's embeddings are made by. It can travel from a worker."""

    manifest: Manifest
    """That of a new store."""
    keywords: Mapping[str, str]
    """The keyword of `embed` for each setting that has one."""
    version1: Version1
    config: Config

    @staticmethod
    def of(front: FrontEnd, storage: Storage) -> "Maker":
        files = front.checkpoint.files
        keywords = {f"{modality}.{key}": name for name, (modality, key) in builders.options_of(front.config).items()}
        keywords |= {key: key for key in ("storage", "dtype", "features")}
        manifest = Manifest(files.name, files.revision, front.fingerprint, front.settings, storage)
        return Maker(manifest, keywords, front.version1, front.config)

    def manifest_for(self, folder: Path, found: Manifest | None) -> Manifest:
        """The one to go on with. Settings may change for a modality of which the store holds nothing."""
        if found is None:
            return self.manifest
        if not is_of_version_1(found.settings) and not self._differences(found):
            return found
        with closing(usable_index(folder, found)) as index:
            is_whole = index.shards().keys() >= found.shards.keys()
            absent = set(get_args(Modality)) - index.modalities() if is_whole else set()
        if absent == set(get_args(Modality)):  # nothing but failures, as a mistyped input leaves
            return replace(
                found, **{name: value for name, value in self.manifest.owner.items() if name not in ("id", "merged")}
            )
        self.check(folder, found, absent)
        return replace(found, fingerprint=self.manifest.fingerprint, settings=self.manifest.settings)

    def check(self, folder: Path, found: Manifest, absent: Container[str] = ()) -> None:
        """The name and revision may differ, if the weights and all that is done with them do not."""
        if differences := self._differences(found, absent):
            raise StoreError(f"{folder} holds other embeddings: {'; '.join(differences[:4])}. Or use another folder")

    def _differences(self, found: Manifest, absent: Container[str] = ()) -> list[str]:
        wanted, own = self.manifest, {self.manifest.fingerprint}
        there, here = ({"storage": each.storage, **each.settings} for each in (found, wanted))
        if is_of_version_1(found.settings):
            own, (then, now) = self.version1.fingerprints, self.version1.side_by_side(found.settings)
            there, here = _of_the_run(there) | then, _of_the_run(here) | now
        if found.fingerprint not in own:
            made_by = f"{found.model} ({found.fingerprint})"
            return [
                f"it was made with the weights and settings of {made_by}, not {wanted.model} ({wanted.fingerprint})"
            ]
        return [
            f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
            + f" (pass {self.keywords.get(key)}={there.get(key)!r} to go on with it)"
            * (key in self.keywords and key in there)
            for key in there | here
            if there.get(key) != here.get(key) and key.partition(".")[0] not in absent
        ]


def _of_the_run(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in _OF_THE_RUN}
