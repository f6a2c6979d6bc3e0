"""Folders of media for bulk jobs, and the check that a store holds exactly them."""

import numpy as np

import mmproj
from tests.samples import error, saved

SMALL = "llava-odd"


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (20 + number % 7, 30, 3), np.uint8)


def write_pictures(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number}.png").write_bytes(saved(picture(number), "PNG"))
    return {str(folder / f"{number}.png"): picture(number) for number in range(count)}


def assert_holds(out, front, pictures, all_of_them=True):
    store = mmproj.open_store(out)
    keys = list(store)
    assert len(keys) == len(set(keys)) == len(store) and not store.verify().damaged
    assert set(keys) == set(pictures) if all_of_them else set(keys) <= set(pictures)
    for key, wanted in zip(keys, front.encode_image([pictures[key] for key in keys]), strict=True):
        assert error(store[key].tensor, wanted.tensor) < 1e-4
    return keys


def shards(out):
    return sorted(out.glob("shards/*.safetensors"))


def flip(path, at):
    """One bit."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
