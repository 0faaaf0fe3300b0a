"""The generators, the discriminators and the R-Net."""

from realatm.networks.conditioning import CONDITIONED_CHANNEL_COUNT
from realatm.networks.custom import CustomGeneratorConfig, NetworkClass
from realatm.networks.generator import Generator, GeneratorConfig
from realatm.networks.interface import ArchitectureConfig, BaseGenerator, Pass
from realatm.networks.unet import UNetConfig, UNetGenerator

__all__ = [
    "CONDITIONED_CHANNEL_COUNT",
    "ArchitectureConfig",
    "BaseGenerator",
    "CustomGeneratorConfig",
    "Generator",
    "GeneratorConfig",
    "NetworkClass",
    "Pass",
    "UNetConfig",
    "UNetGenerator",
]
