"""Mistral's tekken.json, a ranked list of byte strings, as a `tokenizers` BPE."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

# ByteLevel writes a printable byte as itself, and the others as the characters from 256 on.
_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_UNPRINTABLE = [byte for byte in range(256) if chr(byte) not in _ALPHABET]
_STAND_INS = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}


def from_tekken(tekken: Mapping[str, Any]) -> Tokenizer:
    settings, specials = tekken["config"], {token["token_str"]: token["rank"] for token in tekken["special_tokens"]}
    first = settings["default_num_special_tokens"]
    ranks = {
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(_STAND_INS): first + token["rank"]
        for token in tekken["vocab"][: settings["default_vocab_size"] - first]
    }
    # Any two tokens may merge if the result is a token, and the result's rank says how soon.
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks | specials, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(settings["pattern"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    return tokenizer
