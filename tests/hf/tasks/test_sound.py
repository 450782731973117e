"""Tasks that take or make sound, from a folder to what `ptec run` prints, against transformers."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from ptec import hf
from ptec.hf import media, metadata, processing
from ptec.hf.tasks.seq2seq.steering import steering
from ptec.hf.uses.seq2seq import finished
from tests.cli.support import ptec  # noqa: F401
from tests.hf import models
from tests.hf.models import VOCABULARY
from tests.hf.tasks.support import RATE, WORDS, built, clip, letter_tokenizer, saved, tones
from tests.support import Loaded, assert_same, compiled

WHISPER = {"lang_to_id": {"<|en|>": 310, "<|de|>": 311}, "task_to_id": {"transcribe": 313, "translate": 312}}
WHISPER |= {"is_multilingual": True, "no_timestamps_token_id": 319, "decoder_start_token_id": 309, "eos_token_id": 3}
WHISPER |= {"suppress_tokens": [20, *range(309, 320)], "begin_suppress_tokens": [3, 21], "pad_token_id": 3}
WHISPER |= {"forced_decoder_ids": [[1, None], [2, 313]]}


def test_whisper_says_what_generate_says(ptec):  # noqa: F811
    marks = ["<|start|>", "<|en|>", "<|de|>", *(f"<|{number}|>" for number in range(8))]
    words = [*WORDS, *(f"w{number}" for number in range(VOCABULARY - len(WORDS) - len(marks))), *marks]
    tokenizer = transformers.BertTokenizer(
        vocab={word: at for at, word in enumerate(words)}, extra_special_tokens=marks
    )
    processor = transformers.WhisperFeatureExtractor(chunk_length=1)
    model = saved("whisper", tokenizer, processor)
    model.generation_config = transformers.GenerationConfig(**WHISPER)
    model.save_pretrained("tiny")

    def wanted(samples, **settings):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        return tokenizer.decode(model.generate(features, max_new_tokens=7, **settings)[0], skip_special_tokens=True)

    ended, run = built(ptec, check=True)
    assert "share" not in ended.err
    short, long = tones(0.7), tones(2.2)
    assert run("--audio", clip(short), "--max-new-tokens", 10) == {"text": wanted(short)}
    assert len({wanted(short, language=code) for code in ("en", "de")}) == 2
    for code in ("en", "de"):
        assert run("--audio", "clip.wav", "--max-new-tokens", 10, "--language", code)["text"] == wanted(
            short, language=code
        )
    parts = [wanted(piece, language="de") for piece in media.pieces(long, 1, RATE)]
    assert len(parts) >= 3
    assert run("--audio", clip(long), "--max-new-tokens", 10, "--language", "de") == {"text": " ".join(parts)}
    ptec("run", "m.pte", "--audio", "clip.wav", "--language", "fox", ok=False).assert_fails_with("language fox")
    ptec("run", "m.pte", "--audio", "clip.wav", "--language", "translate", ok=False).assert_fails_with("its code")


@pytest.mark.parametrize(
    ("changes", "prompt"),
    [
        ({}, [309, 310, 313, 319]),
        ({"language": "german", "task": "translate"}, [309, 311, 312, 319]),
        ({"forced_decoder_ids": [[1, 311], [2, 313]]}, [309, 311, 313, 319]),
        ({"is_multilingual": False}, [309, 319]),
        ({"no_timestamps_token_id": None, "forced_decoder_ids": [[1, 311], [2, 319]]}, [309, 311, 319]),
    ],
)
def test_the_logits_lead_a_runner_through_whispers_prompt(changes, prompt):
    steer, tokens = steering(transformers.GenerationConfig(**WHISPER | changes), VOCABULARY), [309]
    logits = torch.zeros(VOCABULARY).index_put((torch.tensor([20, 21, 22]),), torch.tensor([3.0, 2, 1]))
    for at in range(len(prompt) + 1):
        tokens.append(int(steer(logits, torch.tensor([tokens[-1:]]), torch.tensor([at])).argmax()))
    assert tokens == [*prompt, 22, 21]


@pytest.mark.parametrize(
    ("tokens", "kept", "time"),
    [
        ([5, 100, 7, 8], 4, None),
        ([5, 100, 7, 130, 131, 8, 150], 7, None),
        ([5, 100, 7, 130, 131, 8], 4, 30),
        ([5, 100, 7, 130, 130, 8, 140, 145], 7, 40),
    ],
)
def test_a_phrase_that_a_window_cuts_is_left_to_the_next(tokens, kept, time):
    assert finished(tokens, 100) == (tokens[:kept], time)


def test_ctc_says_what_the_tokenizer_says(ptec):  # noqa: F811
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFG"]
    tokenizer = letter_tokenizer(transformers.Wav2Vec2CTCTokenizer, letters)
    processor = transformers.Wav2Vec2FeatureExtractor()
    model = saved("wav2vec2", tokenizer, processor, initializer_range=0.5)

    def wanted(samples):
        values = processor(samples, sampling_rate=RATE, return_tensors="pt").input_values
        return tokenizer.decode(model(values).logits[0].argmax(-1))

    _, run = built(ptec, "--max-length", str(RATE))
    assert len(wanted(tones(0.9))) > 5
    assert run("--audio", clip(tones(0.9))) == {"text": wanted(tones(0.9))}
    assert run("--audio", clip(tones(1.5))) == {"text": " ".join(map(wanted, media.pieces(tones(1.5), 1, RATE)))}
    assert run("--audio", clip(tones(0.001))).keys() == {"text"}
    constants = metadata.read("m.pte")
    assert (constants["get_labels"][4:6], constants["get_sample_rate"]) == ([" ", "A"], [RATE])


def test_vits_writes_the_speech_that_transformers_makes(ptec):  # noqa: F811
    tokenizer = letter_tokenizer(transformers.VitsTokenizer, "_abcde f", phonemize=False, pad_token="_", unk_token="_")
    model = saved("vits", tokenizer, noise_scale=0.0, noise_scale_duration=0.0)
    [want] = model(tokenizer("A bad cafe!", return_tensors="pt").input_ids).waveform
    _, run = built(ptec, "--max-length", "32")
    assert run("--prompt", "A bad cafe!", "-o", "speech.wav")["seconds"] == len(want) / RATE
    samples, rate = soundfile.read("speech.wav")
    assert rate == RATE
    assert want.std() > 1e-3
    np.testing.assert_allclose(samples, want, atol=1e-4)
    ptec("run", "m.pte", "--prompt", "a", ok=False).assert_fails_with("--output")
    ptec("run", "m.pte", "--prompt", "??", "-o", "none.wav", ok=False).assert_fails_with(
        "nothing that the model can read"
    )
    assert not Path("none.wav").exists()


def test_a_sample_becomes_the_calls_that_an_app_would_make(ptec):  # noqa: F811
    saved("whisper", transformers.WhisperFeatureExtractor(chunk_length=1))
    source = hf.load("tiny", max_length=4)
    (first, features), *steps = source._calls_for(Path(clip(tones(0.5))))
    kept = [x for name, x in source.methods["text_decoder"].state_dict.items() if name.startswith("state.")]
    assert [bool(x.any()) for x in kept] == [False] * 4
    method = Loaded(compiled(source.methods))
    assert_same(method.run("mel", torch.from_numpy(tones(0.5))), list(features))
    assert (first, [int(position) for _, (_, _, position) in steps]) == ("encoder", [0, 1, 2, 3])
    chosen = [int(method.run(name, *call)[0].argmax()) for name, call in steps]
    assert chosen[:-1] == [int(token) for _, (token, _, _) in steps[1:]]


@pytest.mark.parametrize("count", [4000, 4160])
def test_a_frame_that_the_processor_masks_is_left_out(count, tmp_path):
    model = models.saved(tmp_path, "Wav2Vec2BertForCTC", **models.ENCODER, vocab_size=12, initializer_range=0.2)
    processor, samples = transformers.SeamlessM4TFeatureExtractor(), tones(1)[:count]
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt")
    want = model(**inputs).logits[:, : inputs.attention_mask.sum()]
    assert_same([model(processing.features(processor, samples)).logits], [want])
