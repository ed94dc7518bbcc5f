"""The correlation filter and its features, against dense algebra, plain loops and Pillow."""

import numpy as np
import pytest
from PIL import Image
from scipy import fft

from reid_lightning.tracking.correlation import Correlator, peak_shifts
from reid_lightning.tracking.fhog import fhog
from reid_lightning.tracking.kcf_patches import as_rgb, resample
from tests.reference.kcf import dense_regression, plain_fhog, texture

KERNELS = {
    "gaussian": lambda a, b: np.exp(-np.mean((a - b) ** 2) / 0.5**2),
    "polynomial": lambda a, b: (np.mean(a * b) + 1) ** 7,
    "linear": lambda a, b: np.mean(a * b),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def correlator(shape, kernel="gaussian"):
    return Correlator(shape, kernel, sigma=0.5, degree=7, label_sigma_cells=0.8, regularisation=1e-4)


def maps(channels, shape):
    return np.random.default_rng(0).normal(0, 0.3, (2, channels, *shape))


def response(filters, x, z):
    return filters.respond(filters.train(fft.rfft2(x)), fft.rfft2(x), fft.rfft2(z))


@every_kernel
@pytest.mark.parametrize("shape", [(7, 6), (4, 5)])
def test_the_fourier_solution_is_the_dense_one(kernel, shape):
    filters, (x, z) = correlator(shape, kernel), maps(3, shape)
    weights, predictions = dense_regression(x, z, KERNELS[kernel], 0.8, 1e-4)
    np.testing.assert_allclose(fft.irfft2(filters.train(fft.rfft2(x)), shape), weights, atol=1e-11)
    np.testing.assert_allclose(response(filters, x, z), predictions, atol=1e-11)


@every_kernel
@pytest.mark.parametrize("shape", [(7, 7), (8, 8), (9, 6)])
def test_a_rolled_patch_peaks_at_its_shift(kernel, shape):
    x, _ = maps(3, shape)
    found = response(correlator(shape, kernel), x, np.roll(x, (2, -1), (1, 2)))
    assert 0.99 < found[2, -1] == found.max() < 1
    np.testing.assert_allclose(peak_shifts(found[None]), [[2, -1]], atol=1e-9)


def test_the_gaussian_kernel_of_a_patch_with_itself():
    spectrum = fft.rfft2(maps(3, (7, 6))[0])
    own = correlator((7, 6)).kernel_map(spectrum, spectrum)
    assert own[0, 0] == pytest.approx(1) and own.min() > 0 and own.max() <= 1
    np.testing.assert_allclose(fft.fft2(own).imag, 0, atol=1e-12)


def test_one_linear_channel_is_the_mosse_formula():
    x, z = maps(1, (7, 6))
    down, right = np.array([0, 1, 2, 3, 3, 2, 1]), np.array([0, 1, 2, 3, 2, 1])
    y, a, b = map(fft.fft2, (np.exp(-(down[:, None] ** 2 + right**2) / (2 * 0.8**2)), x[0], z[0]))
    expected = fft.ifft2(y * a.conj() * b / (a.conj() * a + 1e-4 * 42)).real
    np.testing.assert_allclose(response(correlator((7, 6), "linear"), x, z), expected, atol=1e-12)


@every_kernel
def test_duplicating_the_channels_changes_nothing(kernel):
    filters, spectra = correlator((7, 6), kernel), fft.rfft2(maps(3, (7, 6)))
    np.testing.assert_allclose(filters.kernel_map(*spectra.repeat(2, 1)), filters.kernel_map(*spectra))


def test_the_window_is_symmetric():
    np.testing.assert_allclose(correlator((5, 3)).window[:, 1], [0, 0.5, 1, 0.5, 0], atol=1e-7)


def test_the_subcell_peak_is_exact_on_a_parabola_that_wraps_around():
    down, right = fft.fftfreq(8, 1 / 8)[:, None], fft.fftfreq(7, 1 / 7)
    bowl = -((down + 0.3) ** 2) - 2 * (right + 1.2) ** 2
    np.testing.assert_allclose(peak_shifts(np.stack([bowl, 0 * bowl])), [[-0.3, -1.2], [0, 0]])
    np.testing.assert_array_equal(peak_shifts(bowl[None], subcell=False), [[0, -1]])


def test_the_sidelobe_leaves_out_the_peak_cyclically():
    noise = np.random.default_rng(0).normal(size=(12, 12))
    noise[2, 2] = 9
    sidelobe = np.concatenate([noise[5:].ravel(), noise[:5, 5:].ravel()])
    ratios = correlator((12, 12)).peak_to_sidelobe(np.stack([np.roll(noise, (-2, -3), (0, 1)), 0 * noise]))
    np.testing.assert_allclose(ratios, [(9 - sidelobe.mean()) / sidelobe.std(), 0], rtol=1e-5)


@pytest.mark.parametrize("shape", [(8, 8), (22, 27), (32, 16)])
def test_fhog_equals_the_plain_loop(shape):
    images = np.random.default_rng(0).random((2, *shape), np.float32)
    features = fhog(images)
    assert features.shape == (2, 31, shape[0] // 4, shape[1] // 4)
    np.testing.assert_allclose(features, [plain_fhog(image) for image in images], atol=1e-6)
    assert features.min() >= 0 and features[:, :27].max() <= 0.4 + 1e-6 and features[:, 27:].max() <= 0.85


def test_fhog_of_flat_ramped_and_inverted_images():
    assert not fhog(np.full((1, 16, 16), 0.3)).any()
    ramp = fhog(np.tile(np.linspace(0, 1, 16), (1, 16, 1)))[0, :, 1, 1]
    np.testing.assert_allclose(ramp, 0.4 * np.isin(range(31), [0, 18]) + 0.04714 * (np.arange(31) > 26), 1e-5)
    image = texture(np.random.default_rng(0), 24, 24)[None, ..., 0] / 256  # with exactly vertical gradients
    np.testing.assert_allclose(fhog(1 - image), fhog(image)[:, np.r_[9:18, 0:9, 18:31]], atol=1e-6)
    with pytest.raises(ValueError, match="at least 8 px"):
        fhog(np.zeros((1, 7, 20)))


@pytest.mark.parametrize("box", [(10.25, 20.5, 9, 13.5), (5, 8, 70, 45.5), (-20, 40, 60, 50)])
def test_resampling_equals_pillow_on_an_image_whose_border_repeats(box):
    image, (x, y, width, height) = texture(np.random.default_rng(0), 60, 80), box
    padded = np.pad(image / np.float32(255), ((50, 50), (50, 50), (0, 0)), mode="edge")
    corners = (x + 50, y + 50, x + width + 50, y + height + 50)
    expected = [
        Image.fromarray(padded[..., c]).resize((16, 16), Image.Resampling.BILINEAR, corners) for c in range(3)
    ]
    np.testing.assert_allclose(resample(as_rgb(image), np.array([box], float), 16)[0], expected, atol=1e-5)
