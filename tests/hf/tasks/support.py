"""Folders with a tokenizer or a processor, and files of sound and pictures."""

import json
from pathlib import Path

import numpy as np
import soundfile
import transformers
from PIL import Image

from tests.hf.tasks.families import FAMILIES

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fox", "##es", "ran", "far", "who", "dog", "a", "?"]
RATE = 16000


def word_tokenizer(size):
    words = WORDS + [f"w{number}" for number in range(size - len(WORDS))]
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})


def letter_tokenizer(kind, letters, **settings):
    Path("letters.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    return kind("letters.json", **settings)


def saved(family, *tools, **changes):
    """In the folder `tiny`, with its tokenizer and processor."""
    model = FAMILIES[family].saved("tiny", **changes)
    for tool in tools:
        tool.save_pretrained("tiny")
    return model


def built(ptec, *flags, check=False):
    """Compiles `tiny`. Gives what the compiler said, and a way to run the file for its JSON."""
    ended = ptec("compile", "hf:tiny", "-o", "m.pte", *flags)
    if check:  # The file itself says what --task and --max-batch were.
        assert "m.pte matches" in ptec("check", "m.pte", "hf:tiny").out
    return ended, lambda *arguments: json.loads(ptec("run", "m.pte", "--json", *arguments).out)


def tones(seconds, rate=RATE, pitch=220):
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(2 * np.pi * 3 * time)).astype(np.float32)


def clip(samples, path="clip.wav", rate=RATE):
    soundfile.write(path, samples, rate, "FLOAT" if str(path).endswith(".wav") else None)
    return path


def picture(width=90, height=70):
    blocks = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height))
