import numpy as np
import pytest

from wisemae_ray.selection import ranking


@pytest.mark.parametrize(("regions", "selected"), [(0, 0), (1, 1), (5, 1), (6, 2), (15, 3), (35, 7)])
def test_a_fifth_is_rounded_up(regions, selected):
    top = ranking.by_energy(np.arange(regions, dtype=float), np.full(regions, 16), 0.2, None)

    assert top.tolist() == list(range(regions - 1, regions - 1 - selected, -1))


def test_a_cap_on_tiles_stops_at_the_region_that_reaches_it():
    assert ranking.by_energy(np.array([1.0, 4, 3, 2]), np.array([16, 16, 4, 16]), 1, 20).tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_all_strategies_spend_the_same_budget(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_DIVERSE_GROUP", 32)
    generator = np.random.default_rng(seed)
    count = generator.integers(1, 400)
    energy, tiles = generator.random(count), generator.choice([0, 3, 9, 16, 16, 16], count)
    top = ranking.by_energy(energy, tiles, generator.uniform(0.05, 1), None)

    diverse = ranking.by_difference(top, tiles, energy, generator.integers(0, 3, (count, 2)).astype(float))

    for chosen in (ranking.at_random(top, tiles, generator), diverse):
        assert len(set(chosen)) == len(top)
        assert tiles[chosen].sum() == tiles[top].sum()
    assert (energy > energy[diverse].min()).sum() < 2 * len(top)


def test_diverse_takes_one_of_each_kind_where_energy_takes_copies():
    energy = np.arange(15.0, 0, -1)
    kinds = np.array([0, 0, 0, 0, 1, 2, *[3] * 9])
    tiles = np.full(15, 16)

    chosen = ranking.by_difference(ranking.by_energy(energy, tiles, 0.2, None), tiles, energy, np.eye(4)[kinds])

    assert sorted(chosen) == [0, 4, 5]
