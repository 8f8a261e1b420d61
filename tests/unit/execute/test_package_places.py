"""Which layer each Python package of the image goes into."""

import random

import pytest

from kiln.execute.system import LARGE, arrangement


def places(sizes, room):
    large, groups = arrangement(sizes, room)
    assert sorted([*large, *(name for group in groups for name in group)]) == sorted(sizes)
    assert len(large) + len(groups) <= max(room, 1)
    return {frozenset(each) for each in (*([name] for name in large), *groups)}


def random_sizes(seed, count):
    chance = random.Random(seed)
    return {f"p{n}": int(10 ** chance.uniform(3, 8)) for n in range(count)}


@pytest.mark.parametrize("seed", range(20))
def test_a_package_comes_goes_and_grows_without_regrouping_the_others(seed):
    sizes = random_sizes(seed, 100)
    assert {frozenset([n]) for n in sizes if sizes[n] >= LARGE} <= places(sizes, 75)
    without = places({name: size for name, size in sizes.items() if name != "p0"}, 75)
    for size in (1, LARGE, 1000 * LARGE):
        assert {each - {"p0"} for each in places(sizes | {"p0": size}, 75)} - {
            frozenset()
        } == without


@pytest.mark.parametrize("room", [-3, 0, 1, 5, 40, 75])
def test_at_the_limit_the_largest_keep_their_layers_and_one_more_moves_one_other(room):
    sizes = random_sizes(room, 400)
    large, _ = arrangement(sizes, room)
    assert {*large} == {*sorted(sizes, key=sizes.get, reverse=True)[: len(large)]}
    assert len(places(sizes | {"new": 10**10}, room) - places(sizes, room)) <= 2
