import json
import shutil

import pytest
import torch
import transformers
from oracle import answers
from random_model import TEXT, save_random_model

from ember.batch import Batch, Entry
from ember.engine import Engine
from ember.errors import InputError
from ember.sampling import Sampling
from ember.selftest import distance

PROMPTS = ["a", "the kiln fires", "naïve 火 🔥", TEXT, TEXT.upper() * 3]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped": {},
    "tied-ungrouped": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "biased-sharded": {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "shard": "200KB"},
    "llama3-rope": {"rope_parameters": LLAMA3},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
}


def generate(engine, prompts, **sampling):
    sequences = [engine.prepare(prompt, Sampling(**sampling)) for prompt in prompts]
    outputs = list(engine.run(sequences))
    return [[output.token for output in outputs if output.sequence is s] for s in sequences]


def changed_copy(model, folder, file, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((model / file).read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_greedy_tokens_equal_those_of_transformers(tmp_path, device, changes):
    save_random_model(tmp_path, **changes)
    engine = Engine(str(tmp_path), device=str(device), dtype="float32")
    engine.cache.storage.fill_(torch.nan)
    wanted = [answer["token_ids"] for answer in answers(tmp_path, PROMPTS, 40, device)]
    assert len({token for tokens in wanted for token in tokens}) > 20
    assert generate(engine, PROMPTS, max_tokens=40) == wanted


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-4), ("float16", 0.03), ("bfloat16", 0.2)]
)
def test_logits_are_close_in_every_dtype(model, device, name, tolerance):
    engine = Engine(str(model), device=str(device), dtype=name)
    tokens, pages = engine.tokenizer.encode(TEXT * 2), [5, 2, 7, 0, 3, 9]
    with torch.no_grad():
        llama = transformers.AutoModelForCausalLM.from_pretrained(model)
        wanted = llama(torch.tensor([tokens])).logits[0, -2:]
    batches = (
        Batch([], [Entry(tokens[:-1], pages)], device),
        Batch([Entry(tokens, pages)], [], device),
    )
    got = torch.cat([engine.model.forward(batch, engine.cache) for batch in batches])
    assert distance(got.cpu(), wanted) < tolerance


def test_the_older_spelling_of_rope_means_the_same(tmp_path, model):
    new = changed_copy(model, tmp_path / "new", "config.json", rope_parameters=LLAMA3)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    spelling = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 5000}
    old = changed_copy(model, tmp_path / "old", "config.json", **spelling)
    assert torch.equal(Engine(old).model.cos_sin, Engine(new).model.cos_sin)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3}])
def test_a_crowded_cache_changes_no_answer(model, device, sampling):
    prompts = [f"{n} embers" for n in range(7)]
    roomy = Engine(str(model), device=str(device))
    alone = [generate(roomy, [prompt], max_tokens=60, **sampling)[0] for prompt in prompts]

    tight = Engine(str(model), device=str(device), cache_tokens=128, max_batch=4)
    sequences = [tight.prepare(prompt, Sampling(60, **sampling)) for prompt in prompts]
    pushed_out = False
    for _ in tight.run(sequences):
        assert len(tight.running) <= 4
        pushed_out |= any(len(s.tokens) > s.prompt_length for s in tight.waiting)
    assert pushed_out
    assert [s.tokens[s.prompt_length :] for s in sequences] == alone
    assert sorted(tight.cache.free) == list(range(8))


def test_an_answer_ends_at_an_end_token(tmp_path, model):
    [tokens] = generate(Engine(str(model)), ["a"], max_tokens=10)
    folder = changed_copy(model, tmp_path, "generation_config.json", eos_token_id=[1, tokens[4]])
    engine = Engine(folder)
    *before, last = engine.run([engine.prepare("a", Sampling(10))])
    assert (len(before), last.finish_reason) == (tokens.index(tokens[4]), "stop")


def test_an_answer_may_fill_the_context_and_no_more(model):
    engine = Engine(str(model), cache_tokens=32)
    assert len(generate(engine, [[5] * 30])[0]) == 2
    for prompt, max_tokens in (([5] * 32, None), ([5] * 30, 3)):
        with pytest.raises(InputError, match="the context holds 32"):
            engine.prepare(prompt, Sampling(max_tokens))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2.*model_type"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"head_dim": 12}, "multiple of 8"),
        ({"num_hidden_layers": 3}, r"layers\.2\..* is missing"),
        ({"intermediate_size": 64}, r"has shape \(200, 96\)"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, model, changes, message):
    with pytest.raises(InputError, match=message):
        Engine(changed_copy(model, tmp_path, "config.json", **changes))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(tmp_path, model, file):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:99]), lambda p: p.unlink()):
        damage(tmp_path / file)
        with pytest.raises(InputError, match=file):
            Engine(str(tmp_path))
