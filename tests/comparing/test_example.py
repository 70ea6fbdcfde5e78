import jax
import pytest

import tpugraphs as tg
from examples.choose_sharding import build, compare_on


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_the_first_tier_never_drops_what_the_second_would_have_chosen():
    device = "tpu-v6e:4x4"
    winner, *others = compare_on(device).candidates
    assert (winner.tier, winner.fits) == (2, True)
    assert all(each.choice["mesh"]["model"] > 32 for each in others if each.failure)  # Its heads.
    dropped = [each for each in others if each.tier == 1 and not each.failure]
    assert dropped
    for each in dropped:
        with jax.set_mesh(mesh := tg.simulated_mesh(**each.choice["mesh"])):
            step, args, _ = build(mesh, remat=each.choice["remat"])
            found = tg.estimate(step, *args, device=device)
        assert each.seconds <= found.seconds
        assert each.peak_bytes <= found.peak_bytes
        assert not found.fits or found.seconds > winner.seconds
