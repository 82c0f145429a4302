"""Learns a mesh's signed distance field, and writes its surface as a mesh and as a picture."""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from images import Pixels, check_writable, write_image
from meshes import (
    Floats,
    chamfer_distance,
    check_mesh_writable,
    estimate_distances,
    into_unit_cube,
    read_mesh,
    surface_points,
)
from skimage.measure import marching_cubes

import ngpnet

N_LEVELS, FIRST_LEVELS = 8, 3
ENCODING = {
    "otype": "HashGrid",
    "n_levels": N_LEVELS,
    "n_features_per_level": 2,
    "log2_hashmap_size": 19,
    "base_resolution": 8,
    "max_resolution": 128,
}
NETWORK = {"activation": "Softplus", "n_neurons": 64, "n_hidden_layers": 1, "bias": True}
OPTIMIZER = {"otype": "Adam", "beta2": 0.99, "epsilon": 1e-12}
FIRST_RATE, LAST_RATE = 1e-2, 1e-4
VALUE_WEIGHT, NORMAL_WEIGHT, EIKONAL_WEIGHT = 30.0, 1.0, 0.1


@dataclass(frozen=True)
class Sizes:
    steps: int
    batch: int
    points: int  # on the surface; as many lie off it
    resolution: int  # of the extracted mesh, and half that of the picture


GPU_SIZES = Sizes(steps=2000, batch=2**16, points=2**20, resolution=256)
CPU_SIZES = Sizes(steps=500, batch=2**13, points=2**17, resolution=128)


def training_data(mesh: trimesh.Trimesh, count: int, seed: int) -> dict[str, Floats]:
    """The arrays of `Trainer.step`, for points on the surface, near it and all over the cube.

    The eikonal term alone lets a field cross zero anywhere, which leaves floating blobs. So points
    off the surface have a rough distance too.
    """
    rng = np.random.default_rng(seed)
    points, normals = surface_points(mesh, count, seed)
    spreads = np.geomspace(0.005, 0.05, count // 2)[:, None]
    near = points[: count // 2] + spreads * rng.normal(size=(count // 2, 3))
    off = np.concatenate([near.clip(0, 1), rng.random((count // 2, 3))], dtype=np.float32)
    distances = estimate_distances(off, points[: 2**16], normals[: 2**16])

    target = np.concatenate([np.zeros(count, np.float32), distances])
    target_gradient = np.concatenate([normals, np.full_like(off, np.nan)])
    # A weight of 0 makes the trainer ignore a NaN.
    return {
        "x": np.concatenate([points, off]),
        "target": target[:, None],
        "target_gradient": target_gradient,
        "value_weights": VALUE_WEIGHT * np.isfinite(target),
        "gradient_weights": NORMAL_WEIGHT * np.isfinite(target_gradient[:, 0]),
    }


def fit(model: ngpnet.Model, data: dict[str, Floats], steps: int, batch_size: int) -> None:
    device = model.field.device
    arrays = {k: ngpnet.DeviceArray.from_numpy(a, device, dtype="float32") for k, a in data.items()}
    trainer = ngpnet.Trainer(model, loss={"otype": "L1"}, optimizer=OPTIMIZER)

    start = time.perf_counter()
    for step in range(1, steps + 1):
        # Coarse levels settle the shape first. Fine ones join once the rate is too low to upset it.
        progress = step / steps
        model.active_levels = FIRST_LEVELS + int(2 * progress * (N_LEVELS - FIRST_LEVELS))
        trainer.learning_rate = FIRST_RATE * (LAST_RATE / FIRST_RATE) ** progress
        loss = trainer.step(**arrays, eikonal_weights=EIKONAL_WEIGHT, batch_size=batch_size)
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            terms = "  ".join(f"{name} {term:.2e}" for name, term in loss.terms._asdict().items())
            seconds = time.perf_counter() - start
            print(f"step {step:>6}/{steps}  {terms}  {seconds:6.2f} s", flush=True)


def extract_surface(model: ngpnet.Model, resolution: int) -> trimesh.Trimesh | None:
    """The whole zero set within the unit cube, if there is one."""
    axis = np.linspace(0, 1, resolution, dtype=np.float32)
    slab = np.stack(np.meshgrid([0], axis, axis, indexing="ij"), -1).reshape(-1, 3)
    volume = np.stack([model(slab + x * np.eye(3)[0]) for x in axis]).reshape([resolution] * 3)
    if not volume.min() < 0 < volume.max():
        return None
    vertices, faces = marching_cubes(volume, 0, spacing=[axis[1]] * 3)[:2]
    return trimesh.Trimesh(vertices, faces)


def shade(model: ngpnet.Model, size: int, azimuth: float) -> Pixels:
    """Sphere-traces parallel rays from a little above, with y up, and lights the normals."""
    towards_eye = np.array([math.sin(azimuth), 0.35, math.cos(azimuth)])
    towards_eye /= np.linalg.norm(towards_eye)
    right = np.array([math.cos(azimuth), 0, -math.sin(azimuth)])
    up = np.cross(towards_eye, right)
    across, down = (a.reshape(-1, 1) for a in np.meshgrid(*[np.linspace(-0.6, 0.6, size)] * 2))
    offsets = across * right - down * up

    # The field is known only inside the cube: start where each ray enters it.
    faces = (np.array([-0.5, 0.5])[:, None, None] - offsets) / towards_eye
    depth, last = faces.max(0).min(1), faces.min(0).max(1)
    rays = np.flatnonzero(depth > last)
    for _ in range(100):
        distances = model(0.5 + offsets[rays] + depth[rays, None] * towards_eye)[:, 0]
        depth[rays] -= distances
        rays = rays[(abs(distances) > 2e-4) & (depth[rays] > last[rays])]

    hits = depth > last
    normals = model.jacobian(0.5 + offsets[hits] + depth[hits, None] * towards_eye)[1][:, 0]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-9)
    light = (2 * towards_eye + 2 * up - right) / 3
    brightness = 0.15 + 0.6 * (normals @ light).clip(min=0) + 0.25 * abs(normals @ towards_eye)
    pixels = np.ones((size * size, 3), np.float32)
    pixels[hits] = brightness[:, None] * [0.95, 0.8, 0.6]
    return pixels.reshape(size, size, 3)


def eikonal_error(model: ngpnet.Model, x: Floats) -> float:
    return float(abs(np.linalg.norm(model.jacobian(x)[1], axis=2) - 1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", type=Path, help="default: two linked rings")
    parser.add_argument(
        "--steps", type=int, help=f"default: {GPU_SIZES.steps}, or {CPU_SIZES.steps} on a CPU"
    )
    parser.add_argument("--out", type=Path, default="fitted.ply", help="default: %(default)s")
    parser.add_argument("--picture", type=Path, help="default: the mesh's name, with .png")
    parser.add_argument("--seed", type=int, default=1337, help="for the weights and the samples")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, but is {args.steps}")
    try:
        check_mesh_writable(args.out)
        check_writable(picture := args.picture or args.out.with_suffix(".png"))
        mesh = read_mesh(args.mesh)
        model = ngpnet.Model(3, 1, ENCODING, NETWORK, seed=args.seed, device=args.device)
    except (OSError, ValueError, ngpnet.CudaError) as error:
        parser.error(str(error))

    sizes = CPU_SIZES if model.field.device == "cpu" else GPU_SIZES
    print(f"Fitting {len(mesh.faces)} triangles on {model.field.device}", flush=True)
    if not mesh.is_watertight:
        print("The mesh is not closed, so the surface may stray near its holes", flush=True)
    transform = into_unit_cube(mesh)
    mesh.apply_transform(transform)
    fit(model, training_data(mesh, sizes.points, args.seed), args.steps or sizes.steps, sizes.batch)

    surface = extract_surface(model, sizes.resolution)
    if surface is None:
        raise SystemExit("The field has no surface. It needs more steps, or a closed mesh.")
    surface.copy().apply_transform(np.linalg.inv(transform)).export(args.out)
    write_image(picture, np.hstack([shade(model, 2 * sizes.resolution, a) for a in (2.4, -0.7)]))
    print(f"Wrote {args.out} and {picture}")

    print(f"Connected components: {surface.body_count} (the input has {mesh.body_count})")
    chamfer, floor = (chamfer_distance(m, mesh, sizes.points) for m in (surface, mesh))
    print(f"Chamfer distance: {chamfer:.5f} of the cube's side (a perfect fit gives {floor:.5f})")
    fresh = np.random.default_rng([args.seed, 1]).random((2**16, 3), np.float32)
    errors = [eikonal_error(model, x) for x in (fresh, surface_points(mesh, 2**16, 3)[0])]
    print("Mean ||grad f| - 1|: {:.4f} in the cube, {:.4f} on the surface".format(*errors))


if __name__ == "__main__":
    main()
