"""End-to-end training: configs, outputs, resuming, initialization, precision, multiple ranks and stored formats."""

import json
import math
import signal
from pathlib import Path

import pytest
import torch
import yaml
from fixtures import ROOT, compose_config, load_photo_crop, measure_psnr, read_all_frames, run_cli, run_training_process
from lightning import Trainer
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file

from realatm import InputError, Restorer
from realatm.evaluation import dashboard
from realatm.evaluation.runs import Run
from realatm.networks.serialization import read_model
from realatm.restoration.modelfile import find_model_file
from realatm.train import CONFIG_DIRECTORY, run_training
from realatm.training.builder import build_run
from realatm.training.module import RealATM
from realatm.training.optimizer import OrthogonalAdam
from realatm.training.parts import build_generator, instantiate_config

MINIMAL_TRAINER_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "use_distributed_sampler": False,
    "limit_val_batches": 0,
}
INSTRUMENTED_SCRIPT = [str(Path(__file__).with_name("instrumented_training.py"))]


def has_equal_weights(run_directory, other_run_directory):
    actual, expected = (load_file(path / "model.safetensors") for path in (run_directory, other_run_directory))
    return all(torch.equal(actual[key], expected[key]) for key in actual)


def read_curves(run_directory):
    return Run("", run_directory).read_curves()


def compose_video_config(base_overrides, *overrides):
    """Return a small ``experiment=video`` config, without the generator settings of ``base_overrides``."""
    base_overrides = [override for override in base_overrides if not override.startswith("generator")]
    return compose_config(*base_overrides, "experiment=video", "clips.count=6", "clips.longest=6", *overrides)


@pytest.fixture(scope="module")
def reference_run(tiny_overrides, tmp_path_factory):
    """The directory of an uninterrupted run of 6 iterations."""
    run_directory = tmp_path_factory.mktemp("reference_run")
    run_training(compose_config(*tiny_overrides), run_directory)
    return run_directory


def test_default_experiment_has_paper_hyperparameters():
    config = compose_config("experiment=realatm")
    lambda_keys = ("adversarial", "reproduce_teacher", "vae", "degradation", "reproduce_student")
    assert [config.loss[key] for key in lambda_keys] == [1e-3, 0.5, 0.1, 0.2, 0.25] and config.loss.balance == 0
    assert (config.data.batch, config.data.crop, config.data.test_pairs) == (16, 160, 2500)
    assert config.turbulence.strength == [0.5, 2.0]
    schedule = instantiate_config(config.schedule)
    assert (schedule.epochs, schedule.iterations) == (200, 1500) and config.logger.wandb.offline
    assert [schedule(iteration) for iteration in (0, 150_000, 300_000)] == pytest.approx([1e-4, 5.25e-5, 5e-6])


@pytest.mark.parametrize(
    "choice", sorted(f"{path.parent.name}={path.stem}" for path in CONFIG_DIRECTORY.glob("*/*.yaml"))
)
def test_every_config_choice_instantiates(choice):
    config = compose_config(choice)
    defaults = yaml.safe_load((CONFIG_DIRECTORY / f"{choice.replace('=', '/')}.yaml").read_bytes()).get("defaults", [])
    assert all(next(iter(entry)).startswith("override /") for entry in defaults)  # no inheritance within a group
    assert choice == "generator=own" or build_generator(config.generator).multiple in (2, 8)
    for group in ("loss", "schedule", "data", "turbulence", "camera"):
        assert type(instantiate_config(config[group])).__name__ == config[group]._target_.rpartition(".")[2]
    assert config.trainer.devices == 1 or "find_unused" in config.trainer.strategy


def test_run_writes_outputs_and_every_loss_term_has_nonzero_gradient(reference_run):
    scores, curves = json.loads((reference_run / "scores.json").read_text()), read_curves(reference_run)
    assert scores["iteration"] == 6 and scores["test/psnr"] > 10
    assert [path.name for path in sorted((reference_run / "previews").iterdir())] == ["0000003.png", "0000006.png"]
    assert all(curves[key][6] > 0 for key in dashboard.SECTIONS["Gradient norms"])
    assert not Restorer.load(reference_run).temporal


@pytest.mark.parametrize("crash_iteration", [2, 3, 5])
def test_crashed_run_resumes_to_identical_weights(
    tiny_overrides, reference_run, tmp_path, monkeypatch, crash_iteration
):
    config, training_step = compose_config(*tiny_overrides, "checkpoint_every=2"), RealATM.training_step

    def run_step_or_crash(module, batch):
        if module.iteration == crash_iteration:
            raise ZeroDivisionError
        training_step(module, batch)

    with monkeypatch.context() as patch:
        patch.setattr(RealATM, "training_step", run_step_or_crash)
        with pytest.raises(ZeroDivisionError):
            run_training(config, tmp_path)
    assert not has_equal_weights(tmp_path, reference_run)
    run_training(config, tmp_path)
    assert has_equal_weights(tmp_path, reference_run)


def test_run_resumes_to_identical_weights_after_sigkill_and_sigint(
    tiny_overrides, reference_run, tmp_path, monkeypatch
):
    overrides = [*tiny_overrides, "checkpoint_every=2", f"out={tmp_path}"]
    monkeypatch.setenv("SIGNAL_ITERATION", "5")
    assert run_training_process(*overrides, script=INSTRUMENTED_SCRIPT).returncode == -signal.SIGKILL
    monkeypatch.setenv("SIGNAL_ITERATION", "4")
    monkeypatch.setenv("SIGNAL_NAME", "SIGINT")  # a terminal also sends it to the data loader workers
    result = run_training_process(*overrides, "data.workers=1", script=INSTRUMENTED_SCRIPT)
    assert "Resuming" in result.stdout and result.returncode == 130 and "Traceback" not in result.stderr
    assert result.stderr.endswith(f"saved iteration 5; to resume, repeat the command with out={tmp_path}\n")
    run_training(compose_config(*overrides), tmp_path)
    assert has_equal_weights(tmp_path, reference_run)
    assert read_curves(tmp_path)["total/generator"] == read_curves(reference_run)["total/generator"]


def test_resume_rejects_changed_setting(tiny_overrides, reference_run):
    with pytest.raises(InputError, match=r"loss\.vae=0\.1 \(now 1\)"):
        run_training(compose_config(*tiny_overrides, "loss.vae=1"), reference_run)


def test_loading_checkpoint_does_not_execute_pickled_code(tiny_overrides, reference_run, tmp_path):
    marker_path = tmp_path / "executed"

    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    (tmp_path / "config.yaml").write_bytes((reference_run / "config.yaml").read_bytes())
    torch.save({"realatm": PicklePayload()}, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match="not a realatm checkpoint"):
        run_training(compose_config(*tiny_overrides), tmp_path)
    assert not marker_path.exists()


def test_nan_loss_raises_with_term_name_and_preserves_checkpoint(tiny_overrides, tmp_path, monkeypatch):
    compute_generator_losses = RealATM.compute_generator_losses

    def compute_losses_with_nan(module, *inputs):
        terms, restored = compute_generator_losses(module, *inputs)
        return terms | ({"student/kl": terms["student/kl"] * math.nan} if module.iteration == 4 else {}), restored

    monkeypatch.setattr(RealATM, "compute_generator_losses", compute_losses_with_nan)
    with pytest.raises(InputError, match="student/kl became nan at iteration 4"):
        run_training(compose_config(*tiny_overrides), tmp_path)
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["realatm"]["iteration"] == 3


def test_init_share_interpolates_final_weights_toward_initial_weights(tiny_overrides, reference_run, tmp_path):
    for blend_weight in (0, 0.25):
        config = compose_config(*tiny_overrides, f'init="{reference_run}"', f"init_share={blend_weight}")
        run_training(config, tmp_path / str(blend_weight))
    initial, trained, blended = (
        read_model(find_model_file(run_directory))[1]["generator.stem.weight"]
        for run_directory in (reference_run, tmp_path / "0", tmp_path / "0.25")
    )
    assert not torch.equal(trained, blended)
    torch.testing.assert_close(blended, trained.lerp(initial, 0.25), atol=1e-7, rtol=0)


def test_init_loads_weights_and_rejects_mismatched_generator(tiny_overrides, reference_run):
    module, _ = build_run(compose_config(*tiny_overrides, f"init={reference_run}", "seed=5"))
    expected = load_file(reference_run / "model.safetensors")
    assert all(torch.equal(value, expected[key]) for key, value in module.networks.state_dict().items())
    with pytest.raises(InputError, match="matching generator"):
        build_run(compose_config(*tiny_overrides, f"init={reference_run}", "generator.tail=4"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fp16_training_updates_every_network(tiny_overrides, device):
    module, data_module = build_run(compose_config(*tiny_overrides))
    initial = {key: value.clone() for key, value in module.networks.named_parameters()}
    precision = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=256))
    trainer = Trainer(accelerator=device, devices=1, plugins=[precision], max_epochs=1, **MINIMAL_TRAINER_OPTIONS)
    trainer.fit(module, data_module)
    updated_networks = {
        key.split(".")[0] for key, value in module.networks.cpu().named_parameters() if (value != initial[key]).any()
    }
    assert updated_networks == {"generator", "reproducer", "discriminators"}
    assert all(value.isfinite().all() for value in module.parameters())


@pytest.mark.cuda
def test_cuda_graph_matches_eager_training_and_checkpoint_resumes_on_cpu(tiny_overrides, tmp_path, monkeypatch):
    # Without latent noise, the two runs differ only by rounding.
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    overrides, curves = ["schedule.iterations=6", "schedule.rate=1e-3", "generator.widths=[16,16,16]"], {}
    for use_graphs in (False, True):
        config = compose_video_config(tiny_overrides, *overrides, "trainer.accelerator=cuda", f"graphs={use_graphs}")
        graph_runner = run_training(config, tmp_path / str(use_graphs)).lightning_module.graph_runner
        curves[use_graphs] = read_curves(tmp_path / str(use_graphs))
        assert bool(graph_runner) == use_graphs
        assert not use_graphs or graph_runner.graphs
    for key in ("total/generator", "total/discriminator", "teacher/kl", "val/psnr"):
        assert curves[True][key] == pytest.approx(curves[False][key], rel=2e-3)
    module, data_module = build_run(compose_video_config(tiny_overrides, *overrides))
    trainer = Trainer(accelerator="cpu", max_epochs=3, **MINIMAL_TRAINER_OPTIONS)
    trainer.fit(module, data_module, ckpt_path=tmp_path / "True" / "last.ckpt", weights_only=True)
    assert module.iteration == 18


def test_device_resident_clip_cache_gives_identical_weights(tiny_overrides, tmp_path):
    for is_resident in (False, True):
        config = compose_video_config(tiny_overrides, "generator.widths=[16,16,16]", f"data.resident={is_resident}")
        run_training(config, tmp_path / str(is_resident))
    assert has_equal_weights(tmp_path / "False", tmp_path / "True")


@pytest.mark.parametrize("generator_override", ["generator.widths=[16,16,16]", "generator=compact"])
def test_video_experiment_trains_temporal_model_with_every_loss_term(tiny_overrides, tmp_path, generator_override):
    trainer = run_training(compose_video_config(tiny_overrides, generator_override), tmp_path)
    assert type(trainer.lightning_module) is RealATM and Restorer.load(tmp_path).temporal
    curves = read_curves(tmp_path)
    assert all(curves[key][6] > 0 for key in dashboard.SECTIONS["Gradient norms"])


def test_unet_rejects_single_frame_experiment_and_unaligned_crop_size(tiny_overrides):
    with pytest.raises(InputError, match="experiment=video"):
        build_run(compose_config("generator=pyramid"))
    with pytest.raises(InputError, match="multiple of 8"):
        build_run(compose_video_config(tiny_overrides, "data.crop=36"))


def test_zero_adversarial_weight_skips_discriminators(tiny_overrides, reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr("realatm.networks.discriminator.Discriminator.forward", None)
    run_training(compose_config(*tiny_overrides, "loss.adversarial=0"), tmp_path)
    assert read_curves(tmp_path).keys() == read_curves(reference_run).keys()


def test_orthogonal_adam_preserves_update_norm_and_equalizes_singular_values():
    torch.manual_seed(0)
    gradient, updates = torch.randn(16, 1) @ torch.randn(1, 36) + 0.4 * torch.randn(16, 36), []
    for optimizer_class in (torch.optim.Adam, OrthogonalAdam):
        weight = torch.nn.Parameter(torch.zeros(16, 4, 3, 3).contiguous(memory_format=torch.channels_last))
        weight.grad = gradient.view(16, 4, 3, 3)
        optimizer_class([weight], 0.1).step()
        updates.append(weight.detach().flatten(1))
    adam_update, orthogonal_update = updates
    adam_spectrum, orthogonal_spectrum = map(torch.linalg.svdvals, updates)
    assert adam_spectrum.max() > 4 * adam_spectrum.median()
    assert orthogonal_spectrum.max() < 1.6 * orthogonal_spectrum.median()
    assert float(orthogonal_update.norm()) == pytest.approx(float(adam_update.norm()), rel=1e-4)
    assert (orthogonal_update * gradient).sum() < 0


def test_two_rank_sweep_in_one_slurm_task_synchronizes_weights_and_logs_each_job(
    tiny_overrides, tmp_path, capsys, monkeypatch
):
    for name, value in {"JOB_ID": 7, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    sweep = ["trainer=ddp", "logger=offline", "loss.vae=0.1,0.3", "schedule.epochs=1", f"out={tmp_path}", "-m"]
    result = run_training_process(*tiny_overrides, *sweep, script=INSTRUMENTED_SCRIPT)
    assert result.returncode == 0, result.stderr
    for job_index, vae_weight in enumerate((0.1, 0.3)):
        job_directory = tmp_path / str(job_index)
        rank_0, rank_1 = (json.loads((job_directory / f"rank{rank}.json").read_text()) for rank in (0, 1))
        assert rank_0["weights"] == rank_1["weights"] and rank_0["vae"] == rank_1["vae"] == vae_weight
        assert len({*rank_0["batches"], *rank_1["batches"]}) == 6
        assert len(list(job_directory.glob("wandb/offline-run-*"))) == 1
    run_cli("rank", tmp_path, "--by", "val/psnr")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.split()[:1] in (["0"], ["1"])]
    assert sorted(row[1] for row in rows) == ["0.1", "0.3"] and float(rows[0][2]) >= float(rows[1][2])
    run_cli("curves", tmp_path, "-o", tmp_path / "curves.svg")
    svg = (tmp_path / "curves.svg").read_text()
    assert all(f"<!-- {text} -->" in svg for text in ("0: loss.vae=0.1", "1: loss.vae=0.3", "Iteration", "PSNR (dB)"))


def test_both_experiments_log_every_dashboard_key(tiny_overrides, tmp_path, monkeypatch):
    import wandb

    logged_keys, original_log = {"synatm": set(), "realatm": set()}, wandb.Run.log

    def record_logged_keys(run, data, **options):
        assert run.offline
        logged_keys[run.group] |= set(data)
        original_log(run, data, **options)

    monkeypatch.setattr(wandb.Run, "log", record_logged_keys)
    for experiment, overrides in (("synatm", ["data.real=null"]), ("realatm", [])):
        config = compose_config(
            *tiny_overrides, *overrides, f"experiment={experiment}", "logger=offline", "schedule.epochs=1"
        )
        run_training(config, tmp_path / experiment)
    dashboard_keys = {key for keys in dashboard.SECTIONS.values() for key in keys} | set(dashboard.TABLE_KEYS)
    assert logged_keys["synatm"] ^ logged_keys["realatm"] == {"panels/real"}  # this Syn-ATM run has no real data
    assert len(dashboard_keys) > 30 and dashboard_keys <= logged_keys["synatm"]


def test_null_clip_settings_use_defaults(tiny_overrides):
    module, data_module = build_run(
        compose_video_config(tiny_overrides, "clips.restraint=null", "clips.compressed=null")
    )
    assert module.recipe.target_blur_fraction == 0
    assert data_module.training[0]["y"].isfinite().all()


@pytest.mark.parametrize("directory", sorted((ROOT / "tests" / "formats").glob("[0-9]*")), ids=lambda path: path.name)
def test_model_files_and_checkpoints_of_every_released_format_load(tiny_overrides, directory):
    overrides = ["schedule.epochs=3", f"init={directory}"]
    if read_model(find_model_file(directory))[0].temporal:
        config = compose_video_config(tiny_overrides, "generator.widths=[4,8,16]", *overrides)
    else:
        config = compose_config(*tiny_overrides, *overrides)
    module, data_module = build_run(config)
    expected_weights = load_file(directory / "model.safetensors")
    assert all(torch.equal(value, expected_weights[key]) for key, value in module.networks.state_dict().items())
    restored = Restorer.load(directory, "cpu")(load_photo_crop(32, 32))
    assert measure_psnr(restored, read_all_frames(directory / "restored.png")[0].pixels) > 55
    trainer = Trainer(accelerator="cpu", max_epochs=3, **MINIMAL_TRAINER_OPTIONS)
    trainer.fit(module, data_module, ckpt_path=directory / "last.ckpt", weights_only=True)
    assert module.iteration == 9 and next(iter(trainer.optimizers[0].state.values()))["step"] == 9
