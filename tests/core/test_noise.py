import torch

from ddim_ext.core.noise import generators_for, slerp


def test_slerp_moves_evenly_on_the_sphere():
    x, y, angles = torch.tensor([2.0, 0]), torch.tensor([0, 2.0]), torch.linspace(0, torch.pi / 2, 7)
    torch.testing.assert_close(slerp(x, y, torch.linspace(0, 1, 7)), 2 * torch.stack([angles.cos(), angles.sin()], 1))
    torch.testing.assert_close(slerp(x, x, torch.tensor([0.3]))[0], x)


def test_no_two_images_of_a_run_share_a_noise():
    assert len({each.initial_seed() % 2**32 for each in generators_for(0, range(0, 10**6, 10))}) == 10**5
