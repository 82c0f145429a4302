"""Posed pictures for a radiance field: read from a transforms.json, or rendered here.

Coordinates are instant-ngp's: the subject fills about the unit cube. A camera looks along its -z
axis, with +y up.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from images import Pixels, read_image

LENSES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
# The middle, radius and colour of each ball in the built-in scene.
BALLS = [
    ((0.5, 0.5, 0.42), 0.2, (0.9, 0.25, 0.2)),
    ((0.78, 0.55, 0.62), 0.12, (0.2, 0.7, 0.3)),
    ((0.32, 0.72, 0.6), 0.13, (0.2, 0.4, 0.9)),
    ((0.36, 0.26, 0.62), 0.11, (0.95, 0.8, 0.2)),
]


class View(NamedTuple):
    """Each is `[height, width, 3]`."""

    origins: Pixels
    directions: Pixels  # of length 1
    colours: Pixels


class Scene(NamedTuple):
    training: list[View]
    held_out: View
    side: float  # of the cube around (0.5, 0.5, 0.5) that holds everything

    @property
    def views(self) -> list[View]:
        """All of them, with the one that is held out in the middle, where it came from."""
        middle = (len(self.training) + 1) // 2
        return [*self.training[:middle], self.held_out, *self.training[middle:]]


def read_scene(path: Path, max_side: int) -> Scene:
    """`path` is a transforms.json, or a directory with that or with transforms_train.json.

    The held-out view is the first of Blender's test or validation views, or else the middle one
    of the file. Pictures are shrunk by a whole factor, to at most `max_side` pixels.
    """
    if path.is_dir():
        blender = path / "transforms_train.json"
        path = blender if blender.exists() else path / "transforms.json"
    splits = [path.with_name(f"transforms_{split}.json") for split in ("test", "val")]
    tests = [file for file in splits if file.exists() and path.name == "transforms_train.json"]
    try:
        frames = _read_frames(path)
        held_out = _read_frames(tests[0])[0] if tests else frames.pop(len(frames) // 2)
        if not frames:
            raise ValueError(f"{path} has one picture, but needs one more to hold out")
        side = float(held_out.get("aabb_scale", 1))
        return Scene([_view(frame, max_side) for frame in frames], _view(held_out, max_side), side)
    except KeyError as error:
        raise ValueError(f"{path} lacks the key {error}") from error
    except (TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is no transforms.json: {error}") from error


def _read_frames(path: Path) -> list[dict[str, Any]]:
    """Each frame's keys over the file's. Captures often list pictures that were later deleted."""
    shared = json.loads(path.read_text())
    frames = []
    for frame in shared["frames"]:
        stem = path.parent / str(frame["file_path"]).replace("\\", "/")
        candidates = (Path(f"{stem}{suffix}") for suffix in ("", ".png", ".jpg", ".jpeg"))
        if picture := next(filter(Path.is_file, candidates), None):
            frames.append(shared | frame | {"file_path": picture})
    if not frames:
        raise ValueError(f"{path} lists no picture that exists")
    if missing := len(shared["frames"]) - len(frames):
        print(f"Skipping {missing} missing pictures of {path}")
    return frames


def _view(frame: dict[str, Any], max_side: int) -> View:
    picture = read_image(frame["file_path"])
    height, width = picture.shape[:2]
    shrink = min(math.ceil(max(height, width) / max_side), height, width)
    rows, columns = height // shrink, width // shrink
    blocks = picture[: rows * shrink, : columns * shrink].reshape(rows, shrink, columns, shrink, 3)

    # The camera's keys count in the pixels of a `w` by `h` picture, whatever size the file has.
    camera = {"w": width, "h": height} | frame
    u = (np.arange(columns) + 0.5) * shrink * camera["w"] / width
    v = (np.arange(rows) + 0.5) * shrink * camera["h"] / height
    pose = np.array(frame["transform_matrix"], float)
    if pose.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"the transform_matrix of {frame['file_path']} is not 4 x 4")
    origin = pose[:3, 3] * frame.get("scale", 0.33) + frame.get("offset", 0.5)
    rays = _rays(camera, *np.meshgrid(u, v), origin, pose[:3, :3])
    return View(*rays, blocks.mean(axis=(1, 3)))


def _rays(
    camera: dict[str, Any], u: Pixels, v: Pixels, origin: Pixels, rotation: Pixels
) -> tuple[Pixels, Pixels]:
    if camera.get("is_fisheye") or camera.get("camera_model", "OPENCV") not in LENSES:
        raise ValueError(f"the camera's model must be one of {', '.join(LENSES)}, without fisheye")
    focal_x = camera.get("fl_x") or camera["w"] / 2 / math.tan(camera["camera_angle_x"] / 2)
    focal_y = camera.get("fl_y", focal_x)
    if "fl_y" not in camera and "camera_angle_y" in camera:
        focal_y = camera["h"] / 2 / math.tan(camera["camera_angle_y"] / 2)
    x = (u - camera.get("cx", camera["w"] / 2)) / focal_x
    y = (v - camera.get("cy", camera["h"] / 2)) / focal_y
    x, y = _undistorted(x, y, *(camera.get(key, 0) for key in ("k1", "k2", "k3", "p1", "p2")))
    directions = np.stack([x, -y, -np.ones_like(x)], axis=-1) @ rotation.T
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    origins = np.broadcast_to(origin.astype(np.float32), directions.shape)
    return origins, directions.astype(np.float32)


def _undistorted(
    seen_x: Pixels, seen_y: Pixels, k1: float, k2: float, k3: float, p1: float, p2: float
) -> tuple[Pixels, Pixels]:
    """Inverts OpenCV's lens model by fixed-point iteration."""
    x, y = seen_x, seen_y
    for _ in range(8 if any((k1, k2, k3, p1, p2)) else 0):
        r2 = x * x + y * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        x, y = (
            (seen_x - 2 * p1 * x * y - p2 * (r2 + 2 * x * x)) / radial,
            (seen_y - 2 * p2 * x * y - p1 * (r2 + 2 * y * y)) / radial,
        )
    return x, y


def built_in_scene(size: int, n_views: int = 41) -> Scene:
    """Striped, glossy balls, in square pictures from a spiral of cameras."""
    camera = {"w": size, "h": size, "camera_angle_x": 0.7}
    u, v = np.meshgrid(np.arange(size) + 0.5, np.arange(size) + 0.5)
    views = []
    for index, height in enumerate(np.linspace(-0.4, 0.9, n_views)):
        pose = orbit_pose(2.4 * index, math.asin(height), 1.3)
        rays = _rays(camera, u, v, pose[:3, 3] + 0.5, pose[:3, :3])
        views.append(View(*rays, trace_balls(*rays)))
    held_out = views.pop(n_views // 2)
    return Scene(views, held_out, 1.0)


def orbit_pose(azimuth: float, elevation: float, distance: float) -> Pixels:
    """The camera-to-world matrix of an upright camera that faces the origin, where +z is up."""
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    back = np.array([math.cos(azimuth), math.sin(azimuth), math.tan(elevation)])
    back *= math.cos(elevation)
    pose = np.eye(4)
    pose[:3] = np.stack([right, np.cross(back, right), back, distance * back], axis=1)
    return pose


def trace_balls(origins: Pixels, directions: Pixels) -> Pixels:
    light = np.array([0.48, 0.36, 0.8])
    colours, nearest = np.ones_like(directions), np.full(directions.shape[:-1], np.inf)
    for middle, radius, colour in BALLS:
        offsets = origins - middle
        along = -(offsets * directions).sum(axis=-1)
        half_chord_squared = radius**2 + along**2 - np.square(offsets).sum(axis=-1)
        depth = along - np.sqrt(half_chord_squared.clip(min=0))
        hit = (half_chord_squared > 0) & (depth < nearest)
        nearest[hit] = depth[hit]

        rays = directions[hit]
        normals = (offsets[hit] + depth[hit, None] * rays) / radius
        mirrored = rays - 2 * (rays * normals).sum(axis=-1, keepdims=True) * normals
        diffuse = (0.65 + 0.35 * normals @ light) * (0.85 + 0.15 * np.sin(12 * normals[:, 2]))
        gloss = 0.5 * (mirrored @ light).clip(min=0) ** 12
        colours[hit] = (diffuse[:, None] * colour + gloss[:, None]).clip(0, 1)
    return colours
