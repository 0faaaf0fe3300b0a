"""Runs ``realatm-train`` with fault injection, and writes hashes of each rank's batches and weights to rankN.json.

Environment variables select the faults. Rank 0 and its workers receive SIGNAL_NAME (default SIGKILL) at iteration
SIGNAL_ITERATION. Rank FAILING_RANK raises in the job with ``loss.vae=0.3``, at FAILURE_POINT: ``step``, or ``init`` for
just before the process group is created. Rank NAN_LOSS_RANK computes a NaN loss term in iteration 1 of that job.
"""

import atexit
import hashlib
import json
import math
import multiprocessing
import os
import signal
import time
from pathlib import Path

from lightning.pytorch.strategies import DDPStrategy

from realatm.train import main
from realatm.training.module import RealATM

batch_hashes = []
setup_distributed, update_networks = DDPStrategy.setup_distributed, RealATM.update_networks


def hash_tensors(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def inject_failure(failure_point, vae_weight):
    is_failing_rank = os.environ.get("FAILING_RANK") == os.environ.get("LOCAL_RANK", "0")
    if is_failing_rank and os.environ["FAILURE_POINT"] == failure_point and vae_weight == 0.3:
        Path(os.environ["FAILURE_TIME_FILE"]).write_text(str(time.time()))
        if failure_point == "step":
            atexit.register(time.sleep, 600)  # under NCCL, Lightning's exit hook blocks in destroy_process_group
        raise RuntimeError("injected failure")


def setup_distributed_or_fail(strategy):
    inject_failure("init", strategy.lightning_module.loss_weights.vae)
    setup_distributed(strategy)


def update_networks_with_nan_loss(module, inputs):
    terms = update_networks(module, inputs)
    is_nan_rank = os.environ.get("NAN_LOSS_RANK") == str(module.global_rank)
    if is_nan_rank and module.loss_weights.vae == 0.3 and module.iteration == 1:
        terms["teacher/kl"] = terms["teacher/kl"] * math.nan
    return terms


def instrument_batch(module, batch, _):
    inject_failure("step", module.loss_weights.vae)
    batch_hashes.append(hash_tensors(batch.values()))
    if str(module.iteration) == os.environ.get("SIGNAL_ITERATION") and module.global_rank == 0:
        for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
            os.kill(pid, signal.Signals[os.environ.get("SIGNAL_NAME", "SIGKILL")])


def write_rank_report(module):
    report = {"weights": hash_tensors(module.parameters()), "batches": batch_hashes, "vae": module.loss_weights.vae}
    Path(module.trainer.default_root_dir, f"rank{module.global_rank}.json").write_text(json.dumps(report))
    batch_hashes.clear()


if __name__ == "__main__":
    RealATM.on_train_batch_start, RealATM.on_train_end = instrument_batch, write_rank_report
    DDPStrategy.setup_distributed = setup_distributed_or_fail
    RealATM.update_networks = update_networks_with_nan_loss
    main()
