import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmb.models.sampling import BPRSampler
from tests import reference


@given(density=st.floats(0, 1), num_items=st.integers(1, 12))
def test_property_bpr_sampler_is_uniform_over_eligible_items(density, num_items):
    observed = torch.rand(6, num_items) < density
    observed[0], observed[1] = True, False
    sampler = BPRSampler(reference.make_pairs(observed[None]))
    assert sampler.users.tolist() == (observed.any(1) & ~observed.all(1)).nonzero()[:, 0].tolist()
    users = sampler.users.repeat(3000)
    for sampled_items, eligible_mask in zip(
        sampler(users, torch.Generator()), (observed, ~observed), strict=True
    ):
        counts = (users * num_items + sampled_items).bincount(minlength=6 * num_items)
        counts = counts.view(6, num_items)
        assert not counts[~eligible_mask].any()
        expected = eligible_mask / eligible_mask.sum(1, keepdim=True)
        torch.testing.assert_close(
            counts[sampler.users] / 3000, expected[sampler.users], atol=0.05, rtol=0
        )
