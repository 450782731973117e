"""Published models on real inputs. They are downloaded, so `make test` leaves them out. espeak-ng makes the speech."""

import json
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import transformers

from ptec.hf import media
from tests.cli.support import ptec  # noqa: F401
from tests.hf.tasks.support import RATE, clip, picture

SENTENCES = ["Good morning.", "The weather is very nice today.", "We will walk to the market and buy some bread."]


@pytest.fixture
def using(ptec):  # noqa: F811
    """Compiles and checks a model, and gives a way to run it for its JSON."""

    def compiled(name, *flags):
        ptec("compile", f"hf:{name}", "-o", "m.pte", *flags)
        ptec("check", "m.pte", f"hf:{name}", *flags)
        return lambda *arguments: json.loads(ptec("run", "m.pte", "--json", *arguments).out)

    return compiled


def spoken(text):
    subprocess.run(["espeak-ng", "-s", "130", "-w", "spoken.wav", text], check=True)
    return media.read_audio("spoken.wav", RATE)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech(name, using):
    run, samples = using(name), spoken(SENTENCES[2])
    want = transformers.pipeline("automatic-speech-recognition", name)
    settings = {"generate_kwargs": {"num_beams": 1}} if "whisper" in name else {}
    text = run("--audio", clip(samples))["text"]
    assert text == want(samples, **settings)["text"].strip()
    soundfile.write("stereo.flac", soxr.resample(samples, RATE, 44100)[:, None].repeat(2, 1), 44100)
    assert run("--audio", "stereo.flac")["text"] == text
    long = np.concatenate([spoken(sentence) for sentence in SENTENCES] * 5)
    assert len(long) > 35 * RATE
    assert run("--audio", clip(long))["text"].lower().count("morning") == 5


@pytest.mark.parametrize("flags", [(), ("--quantize", "int8")])
def test_translation(flags, using):
    found = using("google-t5/t5-small", *flags)("--prompt", "translate English to German: The house is small.")
    assert found == {"text": "Das Haus ist klein."}


def test_embeddings(using):
    run = using("sentence-transformers/all-MiniLM-L6-v2", "--task", "embeddings")
    results = run("--prompt", "A cat sleeps.", "--prompt", "A kitten naps.", "--prompt", "Stocks fell. " * 60)[
        "results"
    ]
    cat, kitten, stocks = (np.array(result["embedding"]) for result in results)
    assert cat @ cat == pytest.approx(1)
    assert cat @ kitten > 0.5 > cat @ stocks


def test_reranking(using):
    passages = "--context", "Berlin has 3.5 million inhabitants.", "--context", "Cats sleep a lot."
    results = using("cross-encoder/ms-marco-MiniLM-L6-v2")("--prompt", "How many people live in Berlin?", *passages)
    assert [round(result["labels"][0]["score"]) for result in results["results"]] == [1, 0]


def test_names(using):
    [result] = using("dslim/bert-base-NER")("--prompt", "Wolfgang Schmidt lives in New York.")["results"]
    assert [(span["label"], span["text"]) for span in result["spans"]] == [
        ("PER", "Wolfgang Schmidt"),
        ("LOC", "New York"),
    ]


def test_question(using):
    run = using("distilbert/distilbert-base-cased-distilled-squad")
    [result] = run("--prompt", "Where does Ada live?", "--context", "Ada lives in Lisbon with two cats.")["results"]
    assert result["answer"]["text"] == "Lisbon"


def test_mask(using):
    run = using("distilbert/distilbert-base-uncased", "--task", "fill-mask")
    [result] = run("--prompt", "Paris is the [MASK] of France.")["results"]
    assert result["masks"][0][0]["label"] == "capital"


def test_image(using):
    picture(640, 480).save("a.png")
    [want, *_] = transformers.pipeline("image-classification", "microsoft/resnet-50")("a.png")
    [found, *_] = using("microsoft/resnet-50")("--image", "a.png")["labels"]
    assert (found["label"], found["score"]) == (want["label"], pytest.approx(want["score"], abs=5e-3))


def test_detection(using):
    pytest.importorskip("timm", reason="needs timm")
    picture(320, 240).save("a.png")
    want = transformers.pipeline("object-detection", "facebook/detr-resnet-50")("a.png", threshold=0.05)
    found = using("facebook/detr-resnet-50")("--image", "a.png", "--threshold", "0.05")["boxes"]
    assert want
    assert sorted(box["label"] for box in found) == sorted(box["label"] for box in want)
