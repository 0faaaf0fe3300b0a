"""The training hyperparameters that a model file stores, so that fine-tuning can reuse them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from realatm.errors import InputError
from realatm.networks.serialization import read_recipe
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.restoration.modelfile import find_model_file
from realatm.training.losses import LossWeights
from realatm.training.migrations import migrate_settings
from realatm.training.schedule import CosineSchedule

RECIPE_GROUPS = {"loss": LossWeights, "turbulence": Simulator, "camera": Camera, "schedule": CosineSchedule}


@dataclass(frozen=True)
class Recipe:
    """The training settings that a model file stores. They contain no paths, because model files are distributed.

    Args:
        loss, turbulence, camera, schedule: The config groups of the same names.
        target_blur_fraction: ``clips.restraint``, the fraction of a fused frame's blur added to its ground truth.
    """

    loss: LossWeights
    turbulence: Simulator
    camera: Camera
    schedule: CosineSchedule
    target_blur_fraction: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe in the model file's format, which uses the config's keys."""
        groups = {name: asdict(getattr(self, name)) for name in RECIPE_GROUPS}
        return groups | {"clips": {"restraint": self.target_blur_fraction}}

    @classmethod
    def from_model_file(cls, model: str | Path) -> Recipe | None:
        """Return the recipe stored in ``model``, or ``None`` for a file of release 0.2.0 or earlier, which has none."""
        if (settings := read_recipe(find_model_file(model))) is None:
            return None
        settings = migrate_settings(settings)
        try:
            groups = {name: group_class(**settings[name]) for name, group_class in RECIPE_GROUPS.items()}
            return cls(**groups, target_blur_fraction=settings.get("clips", {}).get("restraint", 0.0))
        except (KeyError, TypeError, IndexError) as error:
            cause = f"{model} has a training recipe in an unsupported format ({error!r})"
            raise InputError(f"{cause}; upgrade realatm") from error
