"""Example embeddings, cached in the support set's file by image, model and masks."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from ..classification.prototypes import Example
from ..errors import StorageError
from ..model.loading import Model
from .database import Store
from .support_tables import SliceImage, compute_masks_key

EmbedFunction = Callable[[Sequence[SliceImage]], NDArray]
_BATCH_SIZE = 64
_CRC_BYTES = 4


def load_embeddings(
    examples: Sequence[Example],
    store: Store,
    model: Model,
    load_image: Callable[[str], SliceImage],
    embed: EmbedFunction,
) -> list[NDArray]:
    """Return each example's embedding, computing and caching any that is missing or corrupt.

    Args:
        examples: The user's examples.
        store: The support set's file.
        model: The model whose embeddings are requested.
        load_image: Returns the image for an example's key.
        embed: Computes the embeddings of a batch of images.
    """
    with store.read_transaction() as database:
        # Read as BLOBs, since corrupt text may fail to decode.
        query = (
            "SELECT CAST(key || model AS BLOB), CAST(vector AS BLOB) FROM embeddings"
            " WHERE model LIKE ?"
        )
        cached = dict(database.execute(query, (f"{model.hash}%",)))
    vectors = {}
    for example in examples:
        cache_key = (example.key + model.hash + example.masks).encode()
        if (blob := cached.get(cache_key)) and blob == _append_crc(cache_key, blob[:-_CRC_BYTES]):
            vectors[example.key] = np.frombuffer(blob[:-_CRC_BYTES], "<f4")
    missing = [example.key for example in examples if example.key not in vectors]
    for start in range(0, len(missing), _BATCH_SIZE):
        images = {key: load_image(key) for key in missing[start : start + _BATCH_SIZE]}
        vectors.update(zip(images, embed(list(images.values())), strict=True))
        # Caching is optional: it must neither fail on a read-only file nor upgrade an old one.
        with suppress(StorageError), store.write_transaction(upgrade=False) as database:
            for key, image in images.items():
                save_embedding(database, key, model, compute_masks_key(image.masks), vectors[key])
    return [vectors[example.key] for example in examples]


def save_embedding(
    database: sqlite3.Connection, key: str, model: Model, masks_key: str, vector: NDArray
) -> None:
    """Cache in `database` the `vector` that `model` gave for image `key` and masks `masks_key`."""
    variant = model.hash + masks_key
    blob = _append_crc((key + variant).encode(), vector.astype("<f4").tobytes())
    database.execute("REPLACE INTO embeddings VALUES (?, ?, ?)", (key, variant, blob))


def _append_crc(cache_key: bytes, vector: bytes) -> bytes:
    """The CRC also covers `cache_key`, so that it detects a vector in the wrong row."""
    return vector + crc32(cache_key + vector).to_bytes(_CRC_BYTES, "little")


def delete_stale_embeddings(database: sqlite3.Connection, key: str, model: Model) -> None:
    """Delete the embeddings of `key` in `database`, except those of `model` that undo may need."""
    database.execute(
        "DELETE FROM embeddings WHERE key = :key AND model NOT IN"
        " (SELECT :model || masks_key FROM origin_history WHERE key = :key)",
        {"key": key, "model": model.hash},
    )
