"""Replaceable parts: each setting takes effect, or is rejected before the run writes a file."""

import json
import subprocess
import sys
from functools import reduce

import pytest
import torch
import yaml
from custom_parts import StemRecorder
from fixtures import ROOT, compose_config
from lightning import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file

from realatm import InputError
from realatm.evaluation.runs import Run
from realatm.train import run_training
from realatm.training.builder import build_run
from realatm.training.initialization import load_networks
from realatm.training.migrations import migrate_config
from realatm.training.module import RealATM
from realatm.training.parts import build_generator, instantiate_config, normalize_part_overrides
from realatm.training.recipe import Recipe

RECORDER_OVERRIDE = "+callbacks.recorder._target_=custom_parts.StemRecorder"
EMA_OVERRIDES = ["callbacks=ema", "callbacks.ema.decay=0.5", "schedule.rate=1e-2", RECORDER_OVERRIDE]


def get_recorder(trainer):
    return next(callback for callback in trainer.callbacks if isinstance(callback, StemRecorder))


def load_stem(path):
    return load_file(path)["generator.stem.weight"]


def compose_command_line(*overrides):
    return compose_config(*normalize_part_overrides(list(overrides)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+ema.decay=0.999", "unknown setting ema.decay"),
        ("+sed=1", "did you mean seed"),
        ("+clips.x=1", "only a temporal generator"),
        ("experiment=video +clips.x=1", "unknown setting clips.x"),
        ("+logger.x=1", "unknown setting logger.x"),
        ("+logger.wandb.projcet=a", "did you mean logger.wandb.project"),
        ("+validation.x=1", "unknown setting validation.x"),
        ("+distillation.x=1", "unknown setting distillation.x"),
        ("+optimizer.momentum=0.9", "unknown setting optimizer.momentum"),
        ("+optimizer.lr=0.1", "use schedule.rate"),
        ("+optimizer.eps=-1", "Adam rejected"),
        ("optimizer._target_=torch.nn.ReLU", "not a subclass of torch.optim"),
        ("optimizer=adamw schedule.orthogonal=true", "both select the optimizer"),
        ("+trainer.gradient_clip_val=1", "use gradient_clip="),
        ("gradient_clip=0", "above 0"),
        ("+callbacks.decay=0.9", "add each entry as"),
        ("+callbacks.ema.decay=0.9", r"callbacks.ema._target_ is not set"),
        ("callbacks=ema callbacks.ema.decay=1", "less than 1"),
        ("+extra_losses.a._target_=torch.nn.L1Loss", "has no weight"),
        ("+extra_losses.pixel={_target_:torch.nn.L1Loss,weight:1}", "built-in term"),
        ("extra_losses=l1 +extra_losses.l1.wieght=1", "unknown setting extra_losses.l1.wieght"),
        ("discriminator=paper discriminator._target_=torch.nn.Linear", "unknown setting discriminator.width"),
    ],
)
def test_invalid_setting_is_rejected_before_any_file_is_written(tiny_overrides, tmp_path, override, message):
    base_overrides = [override for override in tiny_overrides if not override.startswith("generator")]
    with pytest.raises(InputError, match=message) as error_info:
        run_training(compose_command_line(*base_overrides, *override.split()), tmp_path)
    assert "\n" not in str(error_info.value) and not list(tmp_path.iterdir())


def test_command_rejects_unknown_section_in_one_line(tmp_path):
    command = [sys.executable, ROOT / "src" / "train.py", "+ema.decay=0.999", "out=run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1 and result.stderr.startswith("realatm-train: unknown setting ema.decay")
    assert result.stderr.count("\n") == 1 and not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("base_override", ["experiment=realatm", "preset=cpu", "experiment=video"])
def test_custom_generator_receives_its_arguments_and_no_builtin_sizes(base_override):
    overrides = [base_override, "generator._target_=custom_parts.KeywordNetwork"]
    config = compose_command_line(*overrides, "+generator.blocks=4", "+generator.latent=8", "+generator.widths=[4]")
    assert build_generator(config.generator).network.arguments == {"blocks": 4, "latent": 8, "widths": [4]}
    merged_config = compose_config(*overrides, "generator.blocks=4")  # as from a config file without generator=own
    assert build_generator(merged_config.generator).network.arguments == {"blocks": 4}


@pytest.mark.parametrize(
    ("override", "class_name"),
    [
        ("seed=0", "Adam"),
        ("optimizer=adamw", "AdamW"),
        ("optimizer=orthogonal", "OrthogonalAdam"),
        ("schedule.orthogonal=true", "OrthogonalAdam"),
        ("+optimizer._target_=torch.optim.AdamW", "AdamW"),
        ("optimizer._target_=torch.optim.SGD", "SGD"),
    ],
)
def test_selected_optimizer_is_used_and_recorded(tiny_overrides, tmp_path, override, class_name):
    config = compose_config(*tiny_overrides, "schedule.epochs=1", override, "++optimizer.weight_decay=0.2")
    generator_optimizer, discriminator_optimizer = run_training(config, tmp_path).optimizers
    assert type(generator_optimizer).__name__ == class_name and type(discriminator_optimizer) is torch.optim.Adam
    assert generator_optimizer.param_groups[0]["weight_decay"] == 0.2
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["optimizer"]["_target_"].endswith(f".{class_name}")
    assert Recipe.from_model_file(tmp_path).schedule.orthogonal == (class_name == "OrthogonalAdam")


def test_optimizer_group_takes_precedence_over_experiment():
    config = migrate_config(compose_config("experiment=video", "optimizer=adam"))
    assert config.optimizer._target_ == "torch.optim.Adam" and not config.schedule.orthogonal


def test_custom_optimizer_follows_schedule_in_every_parameter_group(tiny_overrides, tmp_path):
    overrides = ["optimizer._target_=custom_parts.SignDescent", "schedule.rate=1e-2", RECORDER_OVERRIDE]
    trainer = run_training(compose_config(*tiny_overrides, *overrides), tmp_path)
    update_sizes = torch.stack(get_recorder(trainer).history).diff(dim=0).abs().flatten(1).amax(1)
    expected = [trainer.lightning_module.schedule(iteration) for iteration in range(1, 6)]
    assert update_sizes.tolist() == pytest.approx(expected, rel=1e-3)


def test_extra_loss_is_weighted_logged_and_differentiated(tiny_overrides, tmp_path):
    overrides = ["extra_losses=l1", "extra_losses.l1.weight=2", "extra_losses.l1.student_weight=3"]
    module = run_training(compose_config(*tiny_overrides, *overrides), tmp_path).lightning_module
    curves = Run("", tmp_path).read_curves()
    term_weights = module.loss_weights.get_term_weights() | {"teacher/l1": 2, "student/l1": 3}
    expected_total = sum(weight * curves[name][6] for name, weight in term_weights.items())
    assert curves["total/generator"][6] == pytest.approx(expected_total, rel=1e-5)
    assert curves["gradient/teacher/l1"][6] > 0 and curves["gradient/student/l1"][6] > 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [("custom_parts.DetachedLoss", "without a gradient"), ("torch.nn.L1Loss,reduction:none", "must return a scalar")],
)
def test_extra_loss_with_invalid_output_is_rejected(tiny_overrides, tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        run_training(compose_config(*tiny_overrides, f"+extra_losses.a={{weight:1,_target_:{entry}}}"), tmp_path)


def test_custom_discriminator_trains_and_its_model_can_be_fine_tuned(tiny_overrides, tmp_path):
    base_overrides = [override for override in tiny_overrides if not override.startswith("discriminator")]
    overrides = [*base_overrides, "discriminator._target_=custom_parts.LinearDiscriminator"]
    initial_weights = build_run(compose_command_line(*overrides))[0].networks.state_dict()
    run_training(compose_command_line(*overrides), tmp_path)
    trained_weights = load_file(tmp_path / "model.safetensors")
    warm_start_weights = build_run(compose_config(*overrides, f"init={tmp_path}"))[0].networks.state_dict()
    for domain in ("teacher", "student"):
        key = f"discriminators.{domain}.network.linear.weight"
        assert not torch.equal(trained_weights[key], initial_weights[key])
        assert torch.equal(trained_weights[key], warm_start_weights[key])
    assert torch.equal(load_networks(tmp_path).generator.stem.weight, trained_weights["generator.stem.weight"])


@pytest.mark.parametrize("loss_scale", [None, 256])
def test_gradient_clip_bounds_unscaled_norm_of_each_optimizer(tiny_overrides, loss_scale):
    norms = []

    class NormRecorder(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            gradients = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
            norms.append(float(torch.nn.utils.get_total_norm(gradients)) / (loss_scale or 1))  # fused Adam unscales

    plugins = loss_scale and [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=loss_scale))]
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, "max_epochs": 1}
    trainer = Trainer(accelerator="cpu", plugins=plugins, callbacks=[NormRecorder()], **options)
    trainer.fit(*build_run(compose_config(*tiny_overrides, "gradient_clip=1e-4")))
    assert norms == pytest.approx([1e-4] * 6, rel=1e-2)


@pytest.fixture(scope="module")
def ema_run(tiny_overrides, tmp_path_factory):
    """The directory and the ``StemRecorder`` of an uninterrupted run of 6 iterations with ``callbacks=ema``."""
    run_directory = tmp_path_factory.mktemp("ema_run")
    return run_directory, get_recorder(run_training(compose_config(*tiny_overrides, *EMA_OVERRIDES), run_directory))


def test_ema_weights_are_validated_tested_and_saved(ema_run):
    run_directory, recorder = ema_run

    def assert_is_average(weight, iteration):
        expected = reduce(lambda average, sample: (average + sample) / 2, recorder.history[:iteration])
        torch.testing.assert_close(weight, expected)
        assert not torch.allclose(weight, recorder.history[iteration - 1])

    for weight in (recorder.validation_weight, recorder.test_weight, load_stem(run_directory / "model.safetensors")):
        assert_is_average(weight, 6)
    assert_is_average(load_stem(run_directory / "models" / "epoch_0001.safetensors"), 3)
    best_iteration = json.loads((run_directory / "run.json").read_text())["best"]["iteration"]
    assert_is_average(load_stem(run_directory / "best.safetensors"), best_iteration)


@pytest.mark.parametrize("crash_iteration", [3, 5])
def test_ema_run_resumes_to_identical_weights(tiny_overrides, ema_run, tmp_path, monkeypatch, crash_iteration):
    config, training_step = compose_config(*tiny_overrides, *EMA_OVERRIDES, "checkpoint_every=2"), RealATM.training_step

    def run_step_or_crash(module, batch):
        if module.iteration == crash_iteration:
            raise ZeroDivisionError
        training_step(module, batch)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RealATM, "training_step", run_step_or_crash)
        run_training(config, tmp_path)
    expected = load_stem(ema_run[0] / "model.safetensors")
    for _ in range(2):  # the second call resumes a finished run
        recorder = get_recorder(run_training(config, tmp_path))
        assert torch.equal(load_stem(tmp_path / "model.safetensors"), expected)
        assert torch.equal(recorder.test_weight, expected)


def test_init_share_interpolates_averaged_weights(tiny_overrides, ema_run, tmp_path):
    config = compose_config(*tiny_overrides, *EMA_OVERRIDES, f"init={ema_run[0]}", "init_share=0.25")
    average = get_recorder(run_training(config, tmp_path)).validation_weight
    expected = average.lerp(load_stem(ema_run[0] / "model.safetensors"), 0.25)
    torch.testing.assert_close(load_stem(tmp_path / "model.safetensors"), expected)


@pytest.mark.parametrize("preset", ["cpu", "demo"])
@pytest.mark.parametrize("experiment", ["synatm", "realatm", "distilled"])
def test_size_preset_leaves_training_method_unchanged(experiment, preset):
    expected = migrate_config(compose_config(f"experiment={experiment}"))
    actual = migrate_config(compose_config(f"experiment={experiment}", f"preset={preset}"))
    for section in ("student", "loss", "optimizer", "reproducer", "turbulence", "camera", "gradient_clip", "callbacks"):
        assert actual[section] == expected[section], section


def test_literal_loss_weights_each_term_by_its_lambda_only():
    term_weights = instantiate_config(compose_config("loss=literal").loss).get_term_weights()
    common = {"adversarial": 1e-3, "kl": 0.1, "reconstruction": 0.1}
    teacher = common | {"pixel": 1, "perceptual": 1, "reproduce": 0.5, "degradation": 0.2}
    domains = {"teacher": teacher, "student": common | {"reproduce": 0.25}}
    assert term_weights == {f"{domain}/{name}": domains[domain][name] for domain in domains for name in domains[domain]}
