"""Initializes a run from the weights of a model file, and filters the frameworks' warnings."""

import logging
import warnings
from pathlib import Path

from lightning import Callback
from torch import nn

from realatm.errors import InputError
from realatm.networks import CustomGeneratorConfig, NetworkClass
from realatm.networks.discriminator import DiscriminatorPair
from realatm.networks.reproduce_net import ReproduceNet
from realatm.networks.serialization import read_model
from realatm.restoration.modelfile import find_model_file, load_generator
from realatm.training.losses import Networks

log = logging.getLogger(__name__)
CONDITIONING_LAYER_KEY = "reproducer.told"
"""The layer that conditions an R-Net on the degradation. It is zero-initialized, so a model file may lack it."""
MAX_AUXILIARY_CHANNELS = 512
"""The largest R-Net or discriminator width that a model file may specify, which bounds the memory allocated for it."""
FALLBACK_DISCRIMINATOR_WIDTH = 8  # channels of the built-in pair that replaces a custom one in load_networks
IGNORED_WARNING_PATTERNS = (
    ".*does not have many workers.*",
    ".*sync_dist=True.*",
    ".*resuming from a checkpoint that ended before the epoch ended.*",
    ".*LeafSpec.*",
    ".*in eval mode at the start of training.*",  # extra loss terms are frozen
    ".*smaller than the logging interval.*",
    ".*Grad strides do not match.*",
)


def suppress_framework_warnings() -> None:
    """Hide Lightning's info messages and the warnings that match ``IGNORED_WARNING_PATTERNS``."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    for pattern in IGNORED_WARNING_PATTERNS:
        warnings.filterwarnings("ignore", pattern)


def load_initial_weights(networks: Networks, model: str | Path) -> None:
    """Load the weights of ``model`` (a model file, a run directory or a shipped name) into ``networks``.

    An R-Net or discriminator pair that does not match keeps its random initialization, with a warning.

    Raises:
        InputError: The generator in ``model`` does not match ``networks.generator``.
    """
    saved_architecture, saved_weights = read_model(find_model_file(model))
    architecture = networks.generator.architecture
    # Conditioning maps may be added or removed, and a custom class may have moved to another module.
    ignored_fields = {"temporal": None, "name": None}
    if vars(saved_architecture) | ignored_fields != vars(architecture) | ignored_fields:
        raise InputError(
            f"{model} has {saved_architecture}, but this run has {architecture}; choose the matching generator"
        )
    state = networks.state_dict()
    matching_weights = {
        key: value for key, value in saved_weights.items() if key in state and state[key].shape == value.shape
    }
    mismatched_keys = {*state, *saved_weights} - set(matching_weights)
    is_custom = saved_architecture.kind == CustomGeneratorConfig.kind
    if is_custom and any(key.startswith("generator.") for key in mismatched_keys):
        raise InputError(f"the weights in {model} do not match this run's network; choose the matching generator")
    for prefix, buffer_key in (("reproducer", "reproducer.sigmas"), ("discriminators", "discriminators.emphasis")):
        required_keys = [key for key in state if key.startswith(prefix) and CONDITIONING_LAYER_KEY not in key]
        if any(key not in matching_weights for key in required_keys) or (
            buffer_key in state and (matching_weights[buffer_key] != state[buffer_key]).any()
        ):
            log.warning("%s has no weights that match this run's %s, so those are initialized randomly", model, prefix)
            matching_weights = {key: value for key, value in matching_weights.items() if not key.startswith(prefix)}
    # A zero output bias shows that the student's discriminator was never trained, so it is copied from the teacher's.
    bias_keys = [
        key for key in matching_weights if key.startswith("discriminators.student") and key.endswith("10.bias")
    ]
    if (
        isinstance(networks.discriminators, DiscriminatorPair)
        and bias_keys
        and not matching_weights[bias_keys[0]].any()
    ):
        teacher_weights = {key: value for key, value in matching_weights.items() if ".teacher." in key}
        matching_weights |= {key.replace(".teacher.", ".student."): value for key, value in teacher_weights.items()}
    networks.load_state_dict(matching_weights, strict=False)


class WeightInterpolation(Callback):
    """Interpolates the generator's final weights toward its initial ones, which limits catastrophic forgetting.

    This is weight-space ensembling (Wortsman et al., 2022). It must directly precede the callback that saves the model.

    Args:
        blend_weight: The weight of the initial parameters, from 0 to 1: the config's ``init_share``.
    """

    def __init__(self, generator: nn.Module, blend_weight: float) -> None:
        if not isinstance(blend_weight, int | float) or not 0 <= blend_weight <= 1:
            raise InputError(f"init_share is {blend_weight!r}; it must be from 0 to 1")
        self.generator, self.blend_weight = generator, blend_weight
        self.initial_parameters = [parameter.detach().clone() for parameter in generator.parameters()]

    def on_fit_end(self, *_: object) -> None:
        for parameter, initial_value in zip(self.generator.parameters(), self.initial_parameters, strict=True):
            parameter.detach().lerp_(initial_value.to(parameter.device), self.blend_weight)


def load_networks(model: str | Path, network_class: NetworkClass | None = None) -> Networks:
    """Return all networks of ``model`` in training mode, with the auxiliary widths inferred from their weights.

    ``network_class`` is the class of a custom generator, or its import path.
    """
    generator = load_generator(model, network_class).train().requires_grad_()
    _, weights = read_model(find_model_file(model))
    try:
        reproducer_width = len(weights["reproducer.mixture.0.bias"])
        sigmas = tuple(weights["reproducer.sigmas"].tolist())
    except KeyError as error:
        raise InputError(f"{model} contains only a generator; use a model file that training wrote") from error
    first_bias = weights.get("discriminators.teacher.0.bias")  # absent if the discriminators were a custom class
    discriminator_width = FALLBACK_DISCRIMINATOR_WIDTH if first_bias is None else len(first_bias)
    emphasis = float(weights.get("discriminators.emphasis", 0))
    if (channel_count := max(reproducer_width, discriminator_width, len(sigmas))) > MAX_AUXILIARY_CHANNELS:
        raise InputError(
            f"{model} has an R-Net or discriminator of {channel_count} channels, above the limit of "
            f"{MAX_AUXILIARY_CHANNELS}; use a smaller model"
        )
    reproducer = ReproduceNet(reproducer_width, sigmas, informed=f"{CONDITIONING_LAYER_KEY}.bias" in weights)
    networks = Networks(generator, reproducer, DiscriminatorPair(discriminator_width, emphasis=emphasis))
    load_initial_weights(networks, model)
    return networks
