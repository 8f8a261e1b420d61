"""Which files a shard gets, and which shards can be asked for."""

import random

import pytest
from demo import one_step_project
from support import ROOT, kiln


@pytest.fixture
def shares(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docker")
    from shards import shares

    return shares


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_balanced_and_the_same_in_any_order(shares, seed):
    chance = random.Random(seed)
    count, names = chance.randint(1, 9), [f"d{n % 3}/f{n}.cu" for n in range(chance.randint(9, 99))]
    sizes = {name: chance.randint(1, 9) for name in names}
    seconds = {name: chance.expovariate(0.1) for name in chance.sample(names, len(names) // 2)}
    found = shares(sizes, seconds, count)
    assert found == shares(dict(reversed(sizes.items())), dict(reversed(seconds.items())), count)
    assert found.keys() == sizes.keys()
    of = [[name for name in names if found[name] == index] for index in range(1, count + 1)]
    loads = [sum(seconds.get(name, 0) for name in share) for share in of]
    assert max(loads) - min(loads) <= max(seconds.values()) + 1e-9
    unknown = [len({*share} - seconds.keys()) for share in of]
    assert max(unknown) - min(unknown) <= 1


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(
            (f"--target solo --shard {text}", "counts from 1")
            for text in ("0/4", "5/4", "2", "1/999")
        ),
        ("--shard 1/2", "--target STEP"),
        ("--shard 1/2 --target solo --push localhost:1/image", "makes no image for --push"),
        ("--shard 1/2 --target solo --sccache s3://bucket?anonymous", "anonymous"),
    ],
)
def test_a_shard_that_cannot_be_is_refused(tmp_path, options, said):
    done = kiln("build", "cpu", *options.split(), cwd=one_step_project(tmp_path), code=2)
    assert said in done.stderr
