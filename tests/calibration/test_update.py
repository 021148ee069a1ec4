import torch
from helpers import rmse

from ddim_ext.calibration.update import bands, detail, layout
from ddim_ext.calibration.update.basis import BANDS, Basis


def test_the_fit_recovers_known_weights_by_band():
    basis, terms, images = Basis.of(torch.eye(2), (2, 6, 5)), torch.randn(2000, 3, 2, 30), torch.randn(1, 2, 6, 5)
    torch.testing.assert_close(basis.samples(basis.planes(basis.analyse(images))), images)
    target = bands.weigh_bands(torch.randn(3, 2, BANDS), terms, basis.bands)
    assert rmse(bands.weigh_bands(bands.fit_bands(terms, target, basis.bands)[0], terms, basis.bands), target) < 0.01


def test_the_layout_learns_a_curve_and_not_noise():
    estimate, weights, places = torch.randn(300, 1, 2), torch.ones(200).double(), torch.arange(2)
    target, start = estimate.flip(-1).cos(), torch.zeros(200, 1, 2)
    found, left_out = layout.fit_layout(start, estimate[:200], target[:200], weights, places)
    assert rmse(found(start[:100], estimate[200:]), target[200:]) < 0.05 and rmse(left_out, target[:200]) < 0.05
    noise = torch.randn(200, 1, 48)
    assert layout.fit_layout(0 * noise, torch.randn_like(noise), noise, weights, torch.arange(48))[0] is None


def test_detail_keeps_noise_in_texture_and_none_in_sky():
    basis, weights = Basis.of(torch.eye(1), (1, 16, 16)), torch.ones(48).double()
    textured = (torch.rand(64, 1, 1, 1) < 0.5).float()
    picture, noise, unrelated = torch.randn(3, 64, 1, 16, 16)
    terms = torch.stack([basis.analyse(picture * textured), basis.analyse(noise)], dim=1)
    wanted = (textured - 0.5) * noise  # what one weight for both kinds of image leaves
    found = detail.fit_detail(torch.eye(2), terms[:48], basis.analyse(wanted)[:48], weights, basis)
    assert rmse(found(terms[48:], basis), wanted[48:].flatten(2)) < 0.1
    assert detail.fit_detail(torch.eye(2), terms[:48], basis.analyse(unrelated)[:48], weights, basis) is None
