"""An adapter that makes a user's ``nn.Module`` a generator. Its class is imported only when the user names it."""

import inspect
import sys
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from realatm.errors import InputError
from realatm.networks.conditioning import CONDITIONED_CHANNEL_COUNT
from realatm.networks.interface import BaseGenerator, Pass

NetworkClass = str | type[nn.Module]
"""A class, or its dotted import path."""


def import_class[T](target: str | type, base_class: type[T]) -> type[T]:
    """Return the subclass of ``base_class`` that ``target`` is or names, installed or in the working directory."""
    target_class: Any = target
    if isinstance(target, str):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            target_class = resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            remedy = "pass MODULE.CLASS, where MODULE is installed or is in the working directory"
            raise InputError(f"cannot import {target} ({error}); {remedy}") from error
    if not (isinstance(target_class, type) and issubclass(target_class, base_class)):
        raise InputError(
            f"{target} is not a subclass of {base_class.__module__}.{base_class.__name__}; specify a subclass"
        )
    return target_class


@dataclass(frozen=True)
class CustomGeneratorConfig:
    """The description of a user's network that a model file stores.

    Args:
        name: Dotted path of the class that was trained. It is displayed and compared, but never imported.
        arguments: Keyword arguments of its constructor.
        temporal: Whether the network was trained on fused frames.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    temporal: bool = False
    kind: ClassVar[str] = "own"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.arguments, dict)):
            raise TypeError(f"name must be a str and arguments a dict, but they are {self.name!r}, {self.arguments!r}")

    def build_generator(self, network: NetworkClass | None = None) -> CustomGenerator:
        """Return a generator that wraps ``network(**arguments)``. The user must supply ``network``."""
        if network is None:
            raise InputError(
                f"this model was trained with the class {self.name!r}, and loading a model file never imports code; "
                "pass that class with --network, or with network= in Python"
            )
        network_class = import_class(network, nn.Module)
        try:
            inspect.signature(network_class).bind(**self.arguments)
        except TypeError as error:
            message = f"{network_class.__name__} does not accept the arguments {self.arguments}: {error}"
            raise InputError(message) from error
        return CustomGenerator(self, network_class(**self.arguments))


def _get_integer_attribute(network: nn.Module, name: str, default: int | None, minimum: int) -> Any:
    """Return the attribute ``name`` of ``network``, or ``default`` if the attribute is absent.

    Raise ``InputError`` if the attribute is not an integer of at least ``minimum``.
    """
    value = getattr(network, name, default)
    if value is not default and not (isinstance(value, int) and value >= minimum):
        raise InputError(f"{type(network).__name__}.{name} is {value!r}; it must be an integer of at least {minimum}")
    return value


class CustomGenerator(BaseGenerator):
    """Wraps ``network``, which may define ``multiple``, ``reach``, ``guided``, ``training_pass`` and ``param``.

    The network receives RGB, which for a temporal model is the fused image. If its ``guided`` attribute is true, it
    receives all nine channels of ``conditioning``.
    """

    def __init__(self, architecture: CustomGeneratorConfig, network: nn.Module) -> None:
        multiple = _get_integer_attribute(network, "multiple", 1, minimum=1)
        reach = _get_integer_attribute(network, "reach", None, minimum=0)
        super().__init__(architecture, multiple, reach and -(-reach // multiple) * multiple)
        self.network = network
        self.input_channel_count = CONDITIONED_CHANNEL_COUNT if getattr(network, "guided", False) is True else 3
        if self.input_channel_count > 3 and not self.temporal:
            raise InputError(
                f"{type(network).__name__}.guided is True, which requires fused frames; train it with experiment=video"
            )
        if callable(getattr(network, "param", None)):
            self.param = self._predict_degradation  # assigning the submodule would save its weights twice

    def _predict_degradation(self, c: Tensor) -> Tensor:
        """Return the degradation parameters ``(B, 4, H/2, W/2)`` that the network predicts from the latent ``c``."""
        return self.network.param(c)  # type: ignore[operator]

    def _copy_input(self, y: Tensor) -> Tensor:
        """Return a contiguous copy of the first ``input_channel_count`` channels of ``y`` ``(B, C, H, W)``.

        The user's network may therefore call ``view`` on its input, or modify it in place.
        """
        return y[:, : self.input_channel_count].clone(memory_format=torch.contiguous_format)

    def _validate_output(self, x_hat: object, y: Tensor) -> Tensor:
        """Return ``x_hat`` in float32, or raise ``InputError`` unless it is a tensor ``(B, 3, H, W)``.

        ``y`` is the generator's input, ``(B, C, H, W)``.
        """
        expected_shape = (y.shape[0], 3, *y.shape[2:])
        if not isinstance(x_hat, Tensor) or x_hat.shape != expected_shape:
            actual = f"shape {tuple(x_hat.shape)}" if isinstance(x_hat, Tensor) else f"a {type(x_hat).__name__}"
            raise InputError(
                f"{type(self.network).__name__} returned {actual}; it must return a tensor of shape {expected_shape}"
            )
        return x_hat.float()

    def forward(self, y: Tensor) -> Tensor:
        return self._validate_output(self.network(self._copy_input(y)), y)

    def training_pass(self, y: Tensor, dropout: float = 0.0) -> Pass:
        """Return the network's ``training_pass`` of ``y`` ``(B, C, H, W)``. ``dropout`` is ignored.

        If the network has no such method, the result holds only the output of ``forward``.
        """
        if (custom_training_pass := getattr(self.network, "training_pass", None)) is None:
            return super().training_pass(y)
        result = custom_training_pass(self._copy_input(y))
        if not isinstance(result, Pass):
            raise InputError(
                f"{type(self.network).__name__}.training_pass returned a {type(result).__name__}; "
                "it must return a realatm.networks.Pass"
            )
        return result._replace(x_hat=self._validate_output(result.x_hat, y))
