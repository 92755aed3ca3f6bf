import pytest

from tests import fuzz


@pytest.mark.parametrize("name", fuzz.NAMES)
def test_a_harness_passes_on_its_seeds_and_their_halves(name, tmp_path):
    harness = fuzz.load(name)
    check = harness.checker(tmp_path)
    assert harness.SEEDS
    for seed in harness.SEEDS:
        for data in (seed, seed[: len(seed) // 2], seed[len(seed) // 2 :]):
            check(data)
