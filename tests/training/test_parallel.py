"""The manual's recipe for data-parallel training, in two processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ngpnet
from tests.docs.test_samples import sample_with
from tests.training.setups import FIELD, drawn_rows, smooth_data

RANKS, STEPS, DATASET_ROWS, BATCH_SIZE = 2, 5, 5000, 2**10

SETUP = f"""
import sys
from datetime import timedelta

import numpy as np
import torch.distributed as dist

import ngpnet
from tests.training.setups import ENCODING as encoding, NETWORK as network, on_device, smooth_data

rank, device, folder, steps = int(sys.argv[1]), sys.argv[2], sys.argv[3], {STEPS}
x, target = on_device(device, *smooth_data({DATASET_ROWS})[:2])
store = dist.FileStore(folder + "/store", {RANKS})
dist.init_process_group(
    "gloo", store=store, rank=rank, world_size={RANKS}, timeout=timedelta(minutes=4)
)
"""
OWN_BATCHES = """
batches = [[torch.from_dlpack(rows[1024 * rank :][:1024]) for rows in (x, target)]] * steps
"""
ONE_BAD_GRADIENT = """
trainer.gradient(x, np.full(target.shape, np.nan) if rank else target)
dist.all_reduce(dparams)
trainer.apply()
counters = trainer.steps, trainer.skipped_steps
np.savez(f"{folder}/{rank}.npz", params=model.get_params(), counters=counters)
"""
END = """
np.save(f"{folder}/{rank}.npy", params.cpu().numpy())
dist.barrier()
dist.destroy_process_group()
"""


def run_ranks(device, folder):
    script = SETUP + sample_with("training.md", "dist.all_reduce(") + ONE_BAD_GRADIENT
    script += OWN_BATCHES + sample_with("training.md", "distributed.all_reduce(") + END
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback},
    }
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, str(rank), device, folder], **options)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [dict(np.load(folder / f"{rank}.npz")) for rank in range(RANKS)]


@pytest.mark.backends("cpu", "cuda")
def test_every_rank_takes_the_mean_gradient_of_different_rows(device, tmp_path):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    x, target, _ = smooth_data(DATASET_ROWS)
    alone = ngpnet.Trainer(ngpnet.Model(**FIELD, device=device))
    for step in range(STEPS):
        batches = [drawn_rows(rank, step, BATCH_SIZE, DATASET_ROWS) for rank in range(RANKS)]
        assert np.mean(np.equal(*batches)) < 0.01
        gradients = []
        for rows in batches:
            alone.gradient(x[rows], target[rows])
            gradients.append(alone.dparams.numpy())
        alone.dparams.copy_from(np.mean(gradients, axis=0))
        alone.apply()

    for result in run_ranks(device, tmp_path):
        np.testing.assert_array_equal(result["params"], alone.model.get_params())
        assert list(result["counters"]) == [STEPS, 1]
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(RANKS))
    assert (first == second).all() and (first != alone.model.field.initial_params()).any()
