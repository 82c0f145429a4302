"""The manual's Python samples run, on the CPU.

A page's samples run in order, as one program, in an empty directory. Every sample runs unless it
holds one of the texts in `SKIPPED`; those are only checked for syntax. The tutorial has tests of
its own.
"""

import pytest

from tests.docs.pages import ROOT, run_samples, samples_of

SKIPPED = {
    "torch.cuda.": "needs a GPU",
    "begin_capture(": "needs a GPU, on which tests/training/test_capture.py runs it",
    "dist.all_reduce(": "needs a process group, in which tests/training/test_parallel.py runs it",
    "distributed.all_reduce(": "likewise",
    "from numba ": "needs Numba, with which tests/extensions/test_numba.py does the same",
    "my_extension.": "a fragment: it calls the reader's own code",
    "HashSample(n_input_dims,": "a fragment: it lists signatures",
}

# What a sample takes for granted, by its page and a text that it holds. It runs just before it.
GIVEN = {
    ("checkpoints.md", "model.save("): """
import msgpack, pathlib, ngpnet
model = ngpnet.Model(2, 1, network={"n_neurons": 16})
trainer = ngpnet.Trainer(model)
snapshot = msgpack.packb({"params_binary": model.get_params().tobytes()})
pathlib.Path("from_tiny_cuda_nn.msgpack").write_bytes(snapshot)
""",
    ("instant_ngp.md", "read_config("): """
import json, msgpack, pathlib
config = dict.fromkeys(["encoding", "dir_encoding"], {"otype": "Identity"})
config |= dict.fromkeys(["network", "rgb_network"], {"n_hidden_layers": 0})
pathlib.Path("configs/nerf").mkdir(parents=True)
pathlib.Path("configs/nerf/small.json").write_text(json.dumps(config))
snapshot = {"mode": "nerf", "params_binary": bytes(2 * 16 * (8 + 32))}
pathlib.Path("fox.ingp").write_bytes(msgpack.packb(config | {"snapshot": snapshot}))
""",
    ("pytorch.md", "ngpnet.torch.set_defaults("): "import ngpnet.torch",
    ("training.md", "target_gradient=normals"): """
trainer = ngpnet.Trainer(ngpnet.Model(3, 1, network={"n_neurons": 16}))
x = np.random.randn(64, 3)
radii = np.linalg.norm(x, axis=1, keepdims=True)
distances, normals, is_on_surface = radii - 1, x / radii, abs(radii - 1) < 0.5
""",
}


def is_skipped(sample):
    return any(text in sample for text in SKIPPED)


PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
SAMPLES = {page.name: samples_of(page) for page in PAGES if page.name != "tutorial.md"}
RUN_PAGES = sorted(page for page, samples in SAMPLES.items() if not all(map(is_skipped, samples)))


def sample_with(page, text):
    (sample,) = [sample for sample in SAMPLES[page] if text in sample]
    return sample


@pytest.mark.parametrize("page", RUN_PAGES)
def test_the_samples_of_a_page_run(page, tmp_path):
    parts = []
    for sample in SAMPLES[page]:
        if not is_skipped(sample):
            parts += [code for (at, text), code in GIVEN.items() if at == page and text in sample]
            parts.append(sample)
    run_samples(parts, tmp_path)


@pytest.mark.parametrize("text", SKIPPED)
def test_skipped_samples_are_python(text):
    skipped = [(page, s) for page, samples in SAMPLES.items() for s in samples if text in s]
    assert skipped, "no sample needs this rule"
    for page, sample in skipped:
        compile(sample, page, "exec")
