"""Solves Poisson's equation on the unit square with a small MLP, and draws the result.

The network sees only the Laplacian inside the square and the values on its edge. Both come from a
known solution, which also gives the error.
"""

import argparse
from pathlib import Path

import numpy as np
from images import Pixels, check_writable, write_image
from numpy.typing import NDArray

import ngpnet

ENCODING = {"otype": "Identity", "scale": 2.0, "offset": -1.0}
# A Laplacian needs an activation with curvature, which ReLU has not.
NETWORK = {
    "otype": "FullyFusedMLP",
    "activation": "Sine",
    "sine_frequency": 3,
    "n_neurons": 32,
    "n_hidden_layers": 2,
    "bias": True,
}
LEARNING_RATE, FINAL_RATE = 1e-2, 1e-4
LAPLACIAN_WEIGHT = 1e-4  # about 1 / Laplacian^2, which balances the two terms
N_POINTS, EDGE_SHARE, PICTURE_SIZE = 2**16, 0.25, 256
STEPS, GPU_BATCH_SIZE, CPU_BATCH_SIZE = 3000, 2**14, 2**9

Floats = NDArray[np.float64]


def exact(points: Floats) -> tuple[Floats, Floats]:
    """The solution and its Laplacian, each `[n, 1]`: a wave, on a saddle that has no Laplacian."""
    x, y = points[:, :1], points[:, 1:]
    wave = np.sin(2 * np.pi * x) * np.sin(3 * np.pi * y)
    return wave + (x * x - y * y) / 2, -13 * np.pi**2 * wave


def training_points(seed: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Points of the square, and whether each is on its edge."""
    random = np.random.default_rng(seed)
    points, is_edge = random.random((N_POINTS, 2)), random.random(N_POINTS) < EDGE_SHARE
    axis, side = random.integers(2, size=(2, is_edge.sum()))
    points[is_edge, axis] = side
    return points, is_edge


def solve(model: ngpnet.Model, steps: int, batch_size: int) -> None:
    points, is_edge = training_points(model.seed)
    values, laplacians = exact(points)
    arrays = {
        "x": points,
        "target": np.where(is_edge[:, None], values, np.nan),  # a weight of 0 ignores its target
        "value_weights": is_edge,
        "target_laplacian": laplacians,
        "laplacian_weights": LAPLACIAN_WEIGHT * ~is_edge,
    }
    data = {
        name: ngpnet.DeviceArray.from_numpy(array.astype(np.float32), model.field.device)
        for name, array in arrays.items()
    }
    trainer = ngpnet.Trainer(model, {"otype": "L2"}, {"otype": "Adam", "beta2": 0.99})
    for step, rate in enumerate(np.geomspace(LEARNING_RATE, FINAL_RATE, steps), 1):
        trainer.learning_rate = float(rate)
        loss = trainer.step(**data, batch_size=batch_size)
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            terms = f"edge {loss.terms.value:.3e}  inside {loss.laplacian:.3e}"
            print(f"step {step:>6}/{steps}  {terms}", flush=True)


def coloured(values: Floats) -> Pixels:
    """From blue through white to red, with the greatest magnitude at either end."""
    unit = values.reshape(PICTURE_SIZE, PICTURE_SIZE, 1) / max(abs(values).max(), 1e-30)
    ends = np.where(unit > 0, [0.7, 0.05, 0.1], [0.1, 0.25, 0.65])
    return (1 + abs(unit) * (ends - 1)).astype(np.float32)


def run(args: argparse.Namespace) -> None:
    check_writable(args.out)
    model = ngpnet.Model(2, 1, ENCODING, NETWORK, seed=args.seed, device=args.device)
    batch_size = CPU_BATCH_SIZE if model.field.device == "cpu" else GPU_BATCH_SIZE
    print(f"Solving on {model.field.device}, {batch_size} points a step", flush=True)
    solve(model, args.steps, batch_size)

    ticks = np.linspace(0, 1, PICTURE_SIZE)
    pixels = np.stack(np.meshgrid(ticks, ticks[::-1]), axis=-1).reshape(-1, 2)
    found, expected = model(pixels), exact(pixels)[0]
    error = found - expected
    write_image(args.out, np.hstack([coloured(each) for each in (found, expected, error)]))
    print(f"Wrote {args.out}: the network, the exact solution and their difference, magnified")
    relative = np.linalg.norm(error) / np.linalg.norm(expected)
    print(f"Relative error {relative:.2e}, largest error {abs(error).max():.2e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="poisson.png", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1337, help="for the weights and the points")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    args = parser.parse_args()
    if args.steps < 0:
        parser.error(f"--steps must not be negative, but is {args.steps}")
    try:
        run(args)
    except (OSError, ValueError, ngpnet.CudaError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
