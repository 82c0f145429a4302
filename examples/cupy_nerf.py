"""Trains a radiance field with no framework, and renders the views that it was not shown.

The kernels of cupy_nerf.cu march an occupancy grid, pack the samples and composite them. The counts
stay on the device, so the whole step replays from a CUDA graph. Needs a GPU and CuPy.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from fit_image import psnr
from images import Pixels, check_writable, write_image
from scenes import View, built_in_scene, read_scene

import ngpnet

DEVICE, THREADS = "cuda", 64
SIZES = {
    "MOST_RAYS": 2**15,
    "MOST_STEPS": 1024,  # along a ray
    "MOST_MARCHED": 2**20,  # samples in a step
    "MOST_KEPT": 2**18,  # of those, for the gradient: the ones that nothing hides
    "GRID": 128,  # cells a side
    "PROBES": 2**16,  # cells that a step refreshes
}
SETTINGS = {"STEP": 1 / 256, "NEAR": 0.1, "LEAST_DENSITY": 2.0, "DECAY": 0.8}
GRID = {"otype": "HashGrid", "n_levels": 16, "log2_hashmap_size": 19, "max_resolution": 2048}
NETWORK = {
    "otype": "Graph",
    "layers": [
        {"inputs": ["position"], "n_neurons": 64, "activation": "ReLU"},
        {"name": "geometry", "n_neurons": 16},
        {"inputs": ["geometry", "direction"], "n_neurons": 64, "activation": "ReLU"},
        {"n_neurons": 64, "activation": "ReLU"},
        {"name": "rgb", "n_neurons": 3, "activation": "Sigmoid"},
    ],
    "outputs": ["rgb", {"from": "geometry", "columns": [0, 1], "activation": "TruncExp"}],
}


def kernel_source(side: float) -> str:
    lines = [f"constexpr int {name} = {size};" for name, size in SIZES.items()]
    lines += [f"constexpr float {k} = {v};" for k, v in (SETTINGS | {"SIDE": side}).items()]
    return "\n".join([*lines, Path(__file__).with_suffix(".cu").read_text()])


def ray_table(views: list[View]) -> Any:
    """A `Ray` for each pixel."""
    rows = [np.concatenate(view, axis=2, dtype=np.float32).reshape(-1, 9) for view in views]
    return cupy.asarray(np.concatenate(rows))


class Nerf:
    """All of its work goes to CuPy's current stream, which must be `stream`."""

    def __init__(self, views: list[View], side: float, steps: int, stream: Any) -> None:
        position = GRID | {"name": "position", "n_dims_to_encode": 3}
        direction = {"name": "direction", "otype": "SphericalHarmonics", "degree": 4}
        encoding = {"otype": "Composite", "nested": [position, direction]}
        self.field = field = ngpnet.Field(6, 4, encoding, NETWORK, device=DEVICE, stream=stream.ptr)
        adam = {"otype": "Adam", "learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15}
        decay = {"decay_start": steps // 2, "decay_interval": steps // 8 + 1, "decay_base": 0.5}
        decaying = {"otype": "ExponentialDecay", "nested": adam, **decay}
        self.optimizer = ngpnet.Optimizer(
            field, {"otype": "Ema", "decay": 0.95, "nested": decaying}
        )
        self.kernels = cupy.RawModule(code=kernel_source(side), options=("--std=c++17",))
        passes = [ngpnet.Pass("forward"), ngpnet.Pass("backward", dparams=True)]
        field.prepare(passes)

        def floats(*shape: int) -> Any:
            return cupy.zeros(shape, np.float32)

        rays, marched, kept = SIZES["MOST_RAYS"], SIZES["MOST_MARCHED"], SIZES["MOST_KEPT"]
        self.pixels, self.rays, self.loss = ray_table(views), floats(rays, 9), floats(1)
        self.params, self.dparams = cupy.asarray(field.initial_params()), floats(field.n_params)
        self.inputs, self.outputs = floats(marched, 6), floats(marched, 4)
        self.kept, self.gradients = floats(kept, 6), floats(kept, 4)
        self.spans, self.lengths = cupy.zeros((rays, 2), np.int32), floats(marched)
        self.counts = cupy.asarray(np.int32([0, 0, 16, 0]))  # a `Counts`
        # Every cell starts occupied, and stays so for eight refreshes, while the densities grow.
        start = SETTINGS["LEAST_DENSITY"] / SETTINGS["DECAY"] ** 8
        self.grid = cupy.full(SIZES["GRID"] ** 3, start, np.float32)
        self.workspace = cupy.zeros(field.workspace_bytes(marched, passes), np.uint8)

    def step(self) -> None:
        """Only enqueues."""
        counts, n_rays, params = self.counts, len(self.rays), self.params.data.ptr
        self.launch("draw", n_rays, counts, self.pixels, np.int64(len(self.pixels)), self.rays)
        self.sample(counts, self.rays, params)
        samples = self.spans, self.inputs, self.outputs, self.lengths
        results = self.kept, self.gradients, self.loss
        self.launch("differentiate", n_rays, counts, self.rays, *samples, *results)
        self.field.backward(
            len(self.kept),
            self.kept.data.ptr,
            params,
            self.gradients.data.ptr,
            dparams=self.dparams.data.ptr,
            row_limit=counts[1:].data.ptr,
            workspace=self.workspace.data.ptr,
        )
        self.optimizer.step(params, self.dparams.data.ptr)

        self.launch("probe", SIZES["PROBES"], counts, self.inputs)
        self.evaluate(SIZES["PROBES"], params)
        self.launch("refresh", SIZES["PROBES"], counts, self.outputs, self.grid)
        self.launch("advance", 1, counts)

    def render(self, view: View) -> Pixels:
        """With the averaged weights, and so few rays at a time that all their samples have room."""
        rays, chunk = ray_table([view]), SIZES["MOST_MARCHED"] // SIZES["MOST_STEPS"]
        colours, average = cupy.zeros((len(rays), 3), np.float32), self.optimizer.inference_params
        for first in range(0, len(rays), chunk):
            some = rays[first : first + chunk]
            counts = cupy.asarray(np.int32([0, 0, len(some), -1]))  # without a step, no jitter
            self.sample(counts, some, average.ptr)
            samples = self.spans, self.outputs, self.lengths
            self.launch("shade", len(some), counts, *samples, colours[first:])
        return cupy.asnumpy(colours).reshape(view.colours.shape).clip(0, 1)

    def sample(self, counts: Any, rays: Any, params: int) -> None:
        samples = self.spans, self.inputs, self.lengths
        self.launch("march", len(rays), counts, rays, self.grid, *samples)
        self.evaluate(len(self.inputs), params, row_limit=counts.data.ptr)

    def evaluate(self, n: int, params: int, row_limit: int | None = None) -> None:
        x, y, workspace = (each.data.ptr for each in (self.inputs, self.outputs, self.workspace))
        self.field.forward(n, x, params, y, row_limit=row_limit, workspace=workspace)

    def launch(self, name: str, n_threads: int, *arguments: Any) -> None:
        self.kernels.get_function(name)((-(-n_threads // THREADS),), (THREADS,), arguments)


def as_graph(work: Callable[[], None], stream: Any) -> Callable[[], None]:
    stream.begin_capture()
    work()
    graph = stream.end_capture()
    return lambda: graph.launch(stream)


def train(nerf: Nerf, steps: int, stream: Any) -> None:
    nerf.step()  # which compiles what is left to compile
    stream.synchronize()
    replay, start, shown = as_graph(nerf.step, stream), time.perf_counter(), 0
    for step in range(1, steps + 1):
        if step > 1:
            replay()
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            loss, rays = float(nerf.loss[0]) / (step - shown), int(nerf.counts[2])
            progress = f"step {step:>6}/{steps}  loss {loss:.3e}  {rays:>5} rays"
            print(f"{progress}  {time.perf_counter() - start:6.2f} s", flush=True)
            nerf.loss.fill(0)
            shown = step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = "a transforms.json, or its directory; default: a few balls, rendered here"
    parser.add_argument("scene", nargs="?", type=Path, help=text)
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    text = "pictures are shrunk to it; default: %(default)s"
    parser.add_argument("--max-side", type=int, default=480, help=text)
    parser.add_argument("--out", type=Path, default="held_out.png", help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.max_side) < 1:
        parser.error("--steps and --max-side must be at least 1")
    try:
        check_writable(args.out)
        size = args.max_side
        scene = read_scene(args.scene, size) if args.scene else built_in_scene(size)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")

    views = scene.views
    held_out, shown = views[::10], [view for i, view in enumerate(views) if i % 10]
    print(f"Training on {len(shown)} views, and holding out {len(held_out)}")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        nerf = Nerf(shown, scene.side, args.steps, stream)
        train(nerf, args.steps, stream)
        pictures = [nerf.render(view) for view in held_out]
    write_image(args.out, pictures[0])
    print(f"Wrote {args.out}")
    pairs = zip(pictures, held_out, strict=True)
    print(
        f"PSNR {np.mean([psnr(float(np.square(a - b.colours).mean())) for a, b in pairs]):.2f} dB"
    )


if __name__ == "__main__":
    main()
