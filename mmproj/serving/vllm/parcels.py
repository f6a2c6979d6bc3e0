"""How an item gets to the connector: under a key, as its rows or as their address in one of the engine's stores."""

import base64
import hashlib
import io
import json
from collections.abc import Sequence

from mmproj.errors import StoreError
from mmproj.spec.embedding import Embedding, load_embedding
from mmproj.store import Store

Parcel = dict[str, str]
"""It has "rows" or "address"."""

FIELD = "mmproj"
"""The parcels, by key, lie under this name in a request's `ec_transfer_params`."""


def packed(embedding: Embedding) -> tuple[str, Parcel]:
    """Its key and its parcel. Only a store's outline goes by address."""
    if embedding.tensor.is_meta and embedding.address:
        return _key(embedding, embedding.address.encode()), {"address": embedding.address}
    content = embedding.to_bytes()
    return _key(embedding, _values(content)), {"rows": base64.b64encode(content).decode()}


def unpacked(key: str, parcel: Parcel, stores: Sequence[Store]) -> Embedding:
    """The key is worked out again, so that no request can put other rows under a key that vLLM has cached."""
    if "rows" in parcel:
        content = base64.b64decode(parcel["rows"])
        found, values = [load_embedding(io.BytesIO(content))], _values(content)
    else:
        found = [each for store in stores if (each := store.at(parcel["address"])) is not None]
        values = memoryview(parcel["address"].encode())
    for embedding in found:
        if _key(embedding, values) == key:
            return embedding
    raise StoreError("it does not match its key" if "rows" in parcel else "it is in none of this engine's stores")


def _values(content: bytes | bytearray) -> memoryview:
    """A safetensors file less its header, whose order differs from one writing to the next."""
    return memoryview(content)[8 + int.from_bytes(content[:8], "little") :]


def _key(embedding: Embedding, values: bytes | memoryview) -> str:
    """vLLM's encoder cache and prefix cache both go by this alone, so it covers all that the LM will see."""
    facts = embedding.fingerprint, dict(embedding.settings), embedding.modality, embedding.layout, len(embedding)
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    digest.update(values)
    return digest.hexdigest()
