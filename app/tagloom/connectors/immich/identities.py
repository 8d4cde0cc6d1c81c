"""The identity of an asset's photo. A moved file is a new asset in Immich, and the same photo in the library."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tagloom.connectors.immich.client import SCHEME_PREFIX, ImmichAsset
from tagloom.connectors.source import SourceImage
from tagloom.images import Fingerprint
from tagloom.library import StoredImage, StoredSource


def find_immich_source(sources: Mapping[str, StoredSource]) -> StoredSource | None:
    """There is at most one, because there is one key. Its address may change."""
    return next((source for name, source in sources.items() if name.startswith(SCHEME_PREFIX)), None)


class AssetIdentities:
    """Matches assets with the library's `images`, by asset id, and with the `offline_assets` that they may replace."""

    def __init__(self, images: Mapping[str, StoredImage], offline_assets: Sequence[ImmichAsset]) -> None:
        self._images, self._offline_assets = images, offline_assets
        self._by_stamp = {image.stamp: image for image in images.values()}
        self._by_stamp |= {asset.stamp: images[asset.id] for asset in offline_assets if asset.id in images}

    def get_fingerprint(self, asset: ImmichAsset) -> Fingerprint:
        if (stored := self._images.get(asset.id)) and stored.stamp != asset.stamp:
            return replace(asset.fingerprint, identity=stored.fingerprint.identity)
        stored = stored or (self._by_stamp.get(asset.stamp) if asset.thumbhash else None)
        return stored.fingerprint if stored else asset.fingerprint

    def find_unmoved_assets(self, changed: Iterable[SourceImage]) -> list[ImmichAsset]:
        """Return the offline assets whose file is neither among the stored images nor among the `changed` ones."""
        offline_ids = {asset.id for asset in self._offline_assets}
        stamps = {image.stamp for id, image in self._images.items() if id not in offline_ids} if offline_ids else set()
        stamps |= {image.stamp for image in changed}
        return [asset for asset in self._offline_assets if asset.stamp not in stamps]
