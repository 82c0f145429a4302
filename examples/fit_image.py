"""Fits a photograph with a hash grid and a small MLP, and writes what the network has learned."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
from images import Pixels, check_writable, read_image, write_image

import ngpnet

ENCODING = {
    "otype": "HashGrid",
    "n_levels": 16,
    "n_features_per_level": 2,
    "log2_hashmap_size": 15,
    "base_resolution": 16,
    "per_level_scale": 1.5,
}
NETWORK = {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": 64, "n_hidden_layers": 2}
OPTIMIZER = {
    "otype": "Adam",
    "learning_rate": 1e-2,
    "beta2": 0.99,
    "epsilon": 1e-15,
    "l2_reg": 1e-6,
}
GPU_STEPS, GPU_BATCH_SIZE = 1000, 2**18
CPU_STEPS, CPU_BATCH_SIZE = 500, 2**14


def pixel_centres(height: int, width: int) -> Pixels:
    """`(x, y)` in the unit square for each pixel, row by row."""
    centres = np.empty((height, width, 2), np.float32)
    centres[..., 0] = (np.arange(width) + 0.5) / width
    centres[..., 1] = (np.arange(height)[:, None] + 0.5) / height
    return centres.reshape(-1, 2)


def psnr(mean_squared_error: float) -> float:
    return math.inf if mean_squared_error == 0 else -10 * math.log10(mean_squared_error)


def fit(model: ngpnet.Model, image: Pixels, steps: int, batch_size: int) -> Pixels:
    """Trains `model` on random pixels of `image`, and returns its rendering of them all."""
    device = model.field.device
    x = ngpnet.DeviceArray.from_numpy(pixel_centres(*image.shape[:2]), device=device)
    colours = ngpnet.DeviceArray.from_numpy(image.reshape(-1, 3), device=device)
    trainer = ngpnet.Trainer(model, loss={"otype": "L2"}, optimizer=OPTIMIZER)

    start = time.perf_counter()
    for step in range(1, steps + 1):
        loss = trainer.step(x, colours, batch_size=batch_size)
        # Steps only enqueue work. Reading a loss waits for it, so most are never read.
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            value, seconds = float(loss), time.perf_counter() - start
            print(f"step {step:>6}/{steps}  loss {value:.3e}  {seconds:6.2f} s", flush=True)

    rendering: Pixels = model(x).numpy()
    return rendering.reshape(image.shape).clip(0, 1)


def astronaut() -> Path:
    import skimage.data  # only this default needs scikit-image

    return Path(skimage.data.data_dir) / "astronaut.png"


def run(args: argparse.Namespace) -> None:
    check_writable(args.out)
    image = read_image(args.image or astronaut())
    model = ngpnet.Model(2, 3, ENCODING, NETWORK, seed=args.seed, device=args.device)

    device = model.field.device
    default_steps, batch_size = (
        (CPU_STEPS, CPU_BATCH_SIZE) if device == "cpu" else (GPU_STEPS, GPU_BATCH_SIZE)
    )
    height, width = image.shape[:2]
    print(f"Fitting {width} x {height} pixels on {device}, {batch_size} a step", flush=True)
    rendering = fit(model, image, default_steps if args.steps is None else args.steps, batch_size)

    write_image(args.out, rendering)
    print(f"Wrote {args.out}")
    print(f"PSNR {psnr(float(np.square(rendering - image).mean(dtype=np.float64))):.2f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: scikit-image's astronaut")
    parser.add_argument("--steps", type=int, help=f"default: {GPU_STEPS}, or {CPU_STEPS} on a CPU")
    parser.add_argument("--out", type=Path, default="fitted.png", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1337, help="for the weights and the batches")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 0:
        parser.error(f"--steps must not be negative, but is {args.steps}")
    try:
        run(args)
    except MemoryError:
        parser.error("there is too little memory for this picture; scale it down")
    except (ImportError, OSError, ValueError, ngpnet.CudaError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
