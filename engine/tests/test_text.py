import random
from collections import Counter

import pytest
import tokenizers
import torch
import transformers

from ember.errors import InputError
from ember.sampling import Sampler, Sampling
from ember.tokenizer import TextStream, Tokenizer


def streamed(tokenizer, tokens, stop=(), prompt=()):
    stream, text = TextStream(tokenizer, prompt, stop), ""
    for count, token in enumerate(tokens, 1):
        text += stream.push([token], last=count == len(tokens))
        if stream.stopped:
            break
    return text


def test_streamed_text_is_the_decoded_text_up_to_a_stop(model):
    tokenizer, rng = Tokenizer(model), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["the ", "fire", "é", "火", "🔥", "\n"], k=rng.randint(1, 12)))
        tokens = tokenizer.encode(text)
        assert streamed(tokenizer, tokens) == text
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 6)]
        assert streamed(tokenizer, tokens, [stop, "absent"]) == text[: text.index(stop)]
        noise = rng.choices(range(300), k=20)
        assert streamed(tokenizer, noise) == tokenizer.decode(noise)


def test_sentencepiece_spaces_survive_streaming(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁hot": 0, "▁clay": 1}, "▁hot"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert streamed(tokenizer, [1, 0], prompt=[0]) == " clay hot"
    with pytest.raises(InputError, match="no chat template"):
        tokenizer.encode_chat([{"role": "user", "content": "hot"}])


def test_a_chat_is_encoded_as_transformers_does(model):
    messages = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "火"}]
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    wanted = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(model).encode_chat(messages) == wanted


@pytest.mark.parametrize(
    ("temperature", "top_p", "wanted"),
    [
        (1.0, 1.0, [0.1, 0.6, 0.3]),
        (0.5, 1.0, [1 / 46, 36 / 46, 9 / 46]),
        (1.0, 0.7, [0, 2 / 3, 1 / 3]),
        (1.0, 0.0, [0, 1, 0]),
        (1e-320, 1.0, [0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, wanted):
    sampler = Sampler(Sampling(temperature=temperature, top_p=top_p, seed=1))
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    counts = Counter(sampler.draw(logits) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(3)] == pytest.approx(wanted, abs=0.03)
