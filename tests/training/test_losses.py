"""The networks and loss terms match the paper's architecture and equations."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from fixtures import VGG_PATH, build_small_generator, compose_config, convert_to_batch, load_photo_crop
from safetensors.torch import load_file
from torch import nn
from torch.distributions import Normal, kl_divergence

from realatm.errors import InputError
from realatm.networks.discriminator import DiscriminatorPair
from realatm.networks.generator import Generator, GeneratorConfig
from realatm.networks.reproduce_net import ReproduceNet
from realatm.training.losses import Networks, compute_pixel_loss, compute_structure_loss, compute_total_loss
from realatm.training.parts import instantiate_config
from realatm.training.perceptual import PerceptualLoss, get_vgg_weights_path


def count_convolutions(module):
    return sum(isinstance(layer, nn.Conv2d) for layer in module.modules())


def build_loss_weights(*overrides):
    return instantiate_config(compose_config(*overrides).loss)


def compute_terms_on_random_batch(networks, weights, **extra_inputs):
    """Return the generator's loss terms for a seeded batch with real frames and distillation targets."""
    x, y, real, target = torch.rand(4, 2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    batch = {"x": x, "y": y, "phi": torch.ones(2, 4, 8, 8), "real": real, "target": target} | extra_inputs
    return networks.compute_generator_losses(batch, PerceptualLoss(weights=VGG_PATH), weights)[0]


def test_generator_layer_counts_match_paper():
    generator = Generator(GeneratorConfig())
    encoder = nn.Sequential(generator.encoder, generator.mean)
    submodules = (encoder, generator.decoder, generator.param, generator.stem, generator.tail)
    assert [count_convolutions(submodule) for submodule in submodules] == [5, 5, 2, 1, 2]
    assert len(generator.blocks) == 8


def test_inference_uses_only_encoder_mean_and_ddf_network():
    generator = build_small_generator()
    generator(convert_to_batch(load_photo_crop())).sum().backward()
    unused_modules = {name.split(".")[0] for name, parameter in generator.named_parameters() if parameter.grad is None}
    assert unused_modules == {"log_var", "decoder", "param"}


def test_discriminators_have_unit_spectral_norm_and_share_only_layers_6_to_9():
    pair = DiscriminatorPair(4)
    layer_pairs = enumerate(zip(pair.teacher, pair.student, strict=True), 1)
    assert [number for number, (teacher, student) in layer_pairs if teacher is student] == [6, 7, 8, 9]
    norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() for layer in pair.student]
    assert norms == pytest.approx([1] * 11, abs=0.01)
    assert count_convolutions(DiscriminatorPair(4, share=False)) == 22


def test_reproduce_net_blurs_and_preserves_constant_color():
    constant, noise, reproducer = torch.full((1, 3, 16, 16), 0.3), torch.rand(1, 3, 16, 16), ReproduceNet()
    torch.testing.assert_close(reproducer(constant), constant, atol=1e-4, rtol=0)
    assert reproducer(noise).std() < noise.std() / 2


def test_perceptual_loss_matches_torchvision_conv2_1_and_conv2_2():
    layers = torchvision.models.vgg.make_layers([64, 64, "M", 128, 128])
    layers.load_state_dict({key.removeprefix("features."): value for key, value in load_file(VGG_PATH).items()})
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    x_hat, x = convert_to_batch(load_photo_crop(32, 32)), convert_to_batch(load_photo_crop(32, 32, left=162))
    expected = sum((layers[:end](normalize(x_hat)) - layers[:end](normalize(x))).square().mean() for end in (7, 9)) / 2
    torch.testing.assert_close(PerceptualLoss(weights=VGG_PATH)(x_hat, x), expected)


def test_vgg_loading_raises_without_weights_and_caches_only_required_layers(monkeypatch, tmp_path):
    monkeypatch.setenv("REALATM_CACHE", str(tmp_path))
    fifth_layer = {"features.10.weight": torch.zeros(256, 128, 3, 3), "features.10.bias": torch.zeros(256)}

    def fail_download(*_, **__):
        raise ConnectionError

    def create_mock_model(name, pretrained):
        assert pretrained
        return SimpleNamespace(state_dict=lambda: load_file(VGG_PATH) | {"head": torch.zeros(10**6)} | fifth_layer)

    monkeypatch.setattr(timm, "create_model", fail_download)
    with pytest.raises(InputError, match="cannot download"):
        PerceptualLoss(layers=[5])
    with pytest.raises(InputError, match="does not contain VGG"):
        PerceptualLoss(weights=str(tmp_path))
    monkeypatch.setattr(timm, "create_model", create_mock_model)
    expected = get_vgg_weights_path(5).read_bytes()
    assert len(expected) < 2.3e6
    get_vgg_weights_path(5).write_bytes(expected[:100])  # a truncated cache file is downloaded again
    assert get_vgg_weights_path(5).read_bytes() == expected


def test_every_loss_term_matches_its_equation():
    networks = Networks(build_small_generator(), ReproduceNet(4), DiscriminatorPair(2)).eval()
    x, y, real = torch.rand(3, 2, 3, 16, 16)
    phi, perceptual = torch.randn(2, 4, 8, 8), PerceptualLoss(weights=VGG_PATH)
    torch.manual_seed(1)
    batch = {"x": x, "y": y, "phi": phi, "real": real}
    terms, restored = networks.compute_generator_losses(batch, perceptual, build_loss_weights())
    terms |= networks.compute_discriminator_losses(x, restored)
    torch.manual_seed(1)
    outputs = networks.generator.training_pass(torch.cat([y, real]).contiguous(memory_format=torch.channels_last))

    def compute_mse(prediction, target):
        return np.mean((prediction.detach().numpy() - target.numpy()) ** 2)

    expected = {
        "teacher/pixel": compute_mse(outputs.x_hat[:2], x),
        "teacher/perceptual": perceptual(outputs.x_hat[:2], x).item(),
        "teacher/degradation": compute_mse(networks.generator.param(outputs.c[:2]), phi),
    }
    for domain, rows, degraded in (("teacher", slice(2), y), ("student", slice(2, 4), real)):
        discriminator, x_hat = getattr(networks.discriminators, domain), outputs.x_hat[rows]
        posterior = Normal(outputs.mean[rows], outputs.log_var[rows].exp().sqrt())
        fake_probability, clean_probability = discriminator(x_hat).sigmoid(), discriminator(x).sigmoid()
        log_likelihood = clean_probability.log().mean() + (1 - fake_probability).log().mean()
        expected[f"{domain}/adversarial"] = -fake_probability.log().mean().item()
        expected[f"{domain}/discriminator"] = -log_likelihood.item()
        expected[f"{domain}/reproduce"] = compute_mse(networks.reproducer(x_hat), degraded)
        expected[f"{domain}/reconstruction"] = compute_mse(outputs.y_hat[rows], degraded)
        expected[f"{domain}/kl"] = kl_divergence(posterior, Normal(0, 1)).mean().item()
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected, rel=1e-4)


def test_total_loss_matches_equations_11_to_13():
    weights = build_loss_weights("loss.perceptual_scale=1", "loss.kl_scale=1", "loss.degradation_scale=1")
    teacher_terms = ("pixel", "perceptual", "adversarial", "reproduce", "kl", "reconstruction", "degradation")
    student_terms = ("adversarial", "reproduce", "kl", "reconstruction")
    keys = [f"teacher/{name}" for name in teacher_terms] + [f"student/{name}" for name in student_terms]
    terms = dict(zip(keys, torch.arange(1.0, 12.0), strict=True))
    expected = (1 + 2 + 0.003 + 2 + 1.1 + 1.4) + (0.008 + 2.25 + 2.1)
    assert compute_total_loss(terms, weights.get_term_weights()) == pytest.approx(expected)


def test_structure_loss_is_zero_for_brightness_offset_and_one_for_constant_output():
    x = torch.rand(1, 1, 32, 32).expand(1, 3, -1, -1)
    assert compute_structure_loss(x + 0.1, x) == pytest.approx(0, abs=1e-4)
    assert compute_structure_loss(x * 0 + 0.5, x) == pytest.approx(1, abs=0.02)


def test_balance_weights_samples_by_inverse_mse():
    x_hat = torch.tensor([0.03, 0.3]).view(2, 1, 1, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(compute_pixel_loss(x_hat, torch.zeros(2, 1, 1, 1), balance=1), x_hat)
    assert math.isclose(gradient[0] / gradient[1], 0.1 * 0.0901 / 0.001, rel_tol=1e-3)


def test_distillation_loss_is_masked_by_target_confidence():
    networks = Networks(build_small_generator(), ReproduceNet(4), DiscriminatorPair(2))
    weights = build_loss_weights("experiment=distilled")
    masked, unmasked = (
        compute_terms_on_random_batch(networks, weights, confidence=torch.full((2, 1, 16, 16), confidence))
        for confidence in (0.0, 1.0)
    )
    assert masked["student/pixel"] == 0 and unmasked["student/pixel"] > 0.1
    assert "student/reproduce" not in unmasked and "student/adversarial" not in unmasked


def test_conditioned_reproduce_net_receives_gradients_only_from_teacher():
    networks = Networks(build_small_generator(), ReproduceNet(4, informed=True), DiscriminatorPair(2))

    def has_gradient(term_name, network):
        term = compute_terms_on_random_batch(networks, build_loss_weights())[term_name]
        gradients = torch.autograd.grad(term, list(network.parameters()), allow_unused=True)
        return any(gradient is not None and gradient.any() for gradient in gradients)

    assert has_gradient("teacher/reproduce", networks.reproducer.told)
    assert not has_gradient("teacher/reproduce", networks.generator)
    assert has_gradient("student/reproduce", networks.generator)
    assert not has_gradient("student/reproduce", networks.reproducer)
