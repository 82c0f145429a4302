import importlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ngpnet
from tests.torch.conftest import backend  # noqa: F401  (skips a GPU that PyTorch cannot use)

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH, HEIGHT, FOCAL = 24, 18, 30.0


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    """Runs an example's `main` in this process, and returns what it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def scenes(example):
    return importlib.import_module("scenes")


def printed_psnr(output):
    return float(re.fullmatch(r"PSNR (\S+) dB", output.splitlines()[-1])[1])


def write_frames(scenes, directory, stem, azimuths, *, centre=(WIDTH / 2, HEIGHT / 2), scale=0.33):
    """Pictures of the balls from a pinhole camera, and their frames."""
    u, v = np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5)
    towards = np.stack([u - centre[0], centre[1] - v, np.full_like(u, -FOCAL)], axis=-1)
    towards /= np.linalg.norm(towards, axis=-1, keepdims=True)
    frames = []
    for index, azimuth in enumerate(azimuths):
        pose = scenes.orbit_pose(azimuth, 0.3 + 0.3 * np.sin(3 * azimuth), 1.3 / scale)
        origins = np.broadcast_to(pose[:3, 3] * scale + 0.5, towards.shape)
        colours = scenes.trace_balls(origins, towards @ pose[:3, :3].T)
        alpha = (colours < 1).any(axis=-1, keepdims=True)
        rgba = np.rint(255 * alpha * np.concatenate([colours, alpha], axis=-1)).astype(np.uint8)
        Image.fromarray(rgba).save(directory / f"{stem}{index}.png")
        frames.append({"file_path": f"./{stem}{index}", "transform_matrix": pose.tolist()})
    return frames


def write_blender(scenes, directory):
    angle = 2 * np.arctan(WIDTH / 2 / FOCAL)
    for split, azimuths in [("train", np.arange(12) * np.pi / 6), ("test", [0.25])]:
        frames = write_frames(scenes, directory, split, azimuths)
        keys = {"camera_angle_x": angle, "frames": frames}
        (directory / f"transforms_{split}.json").write_text(json.dumps(keys))
    return directory


def write_instant_ngp(scenes, directory):
    """Its camera is off centre, and counts in pixels half as large as the files'."""
    azimuths = np.arange(13) * 2 * np.pi / 13
    frames = write_frames(scenes, directory, "view", azimuths, centre=(13, 8), scale=0.5)
    frames = [f | {"file_path": f"{f['file_path']}.png", "cx": 26} for f in frames]
    frames.append(frames[0] | {"file_path": "deleted.png"})
    camera = {"w": 2 * WIDTH, "h": 2 * HEIGHT, "fl_x": 2 * FOCAL, "fl_y": 2 * FOCAL, "cy": 16}
    keys = camera | {"cx": 0, "scale": 0.5, "aabb_scale": 2, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(keys))
    return directory / "transforms.json"


def test_the_eikonal_loss_trains_a_distance(example, device):
    output = example("torch_eikonal", "--steps", 80, "--device", device)
    unit_error, distance_error = (float(line.split()[-1]) for line in output.splitlines()[-2:])
    assert unit_error < 0.3  # 1 at the start
    assert distance_error < 0.01  # 0.025 at the start


@pytest.mark.parametrize(("write", "side"), [(write_blender, 1), (write_instant_ngp, 2)])
def test_a_scenes_rays_meet_what_its_pictures_show(scenes, tmp_path, write, side):
    scene = scenes.read_scene(write(scenes, tmp_path), 100)
    assert (len(scene.training), scene.side) == (12, side)
    for view in [*scene.training, scene.held_out]:
        traced = scenes.trace_balls(view.origins, view.directions)
        np.testing.assert_allclose(view.colours, traced, atol=0.003)
    assert not any(np.allclose(view.origins, scene.held_out.origins) for view in scene.training)


def test_shrinking_averages_colours_and_rays(scenes, tmp_path):
    path = write_instant_ngp(scenes, tmp_path)
    full, half = (scenes.read_scene(path, side).held_out for side in (WIDTH, WIDTH // 2))
    for large, small in zip(full, half, strict=True):
        means = large.reshape(HEIGHT // 2, 2, WIDTH // 2, 2, 3).mean(axis=(1, 3))
        np.testing.assert_allclose(small, means, atol=1e-3)


def test_a_lens_is_undone(scenes, tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.png")
    frames = [{"file_path": "a.png", "transform_matrix": np.eye(4).tolist()}] * 2
    lens = {"fl_x": 4, "k1": 0.1, "k2": -0.05, "p1": 0.01, "p2": -0.02}
    (tmp_path / "transforms.json").write_text(json.dumps(lens | {"frames": frames}))
    right, up, back = scenes.read_scene(tmp_path, 4).held_out.directions[0, 3]
    x, y = -right / back, up / back
    r2 = x * x + y * y
    radial = 1 + 0.1 * r2 - 0.05 * r2**2
    assert x * radial + 0.02 * x * y - 0.02 * (r2 + 2 * x * x) == pytest.approx(1.5 / 4, abs=1e-5)
    assert y * radial - 0.04 * x * y + 0.01 * (r2 + 2 * y * y) == pytest.approx(-0.5 / 4, abs=1e-5)


@pytest.mark.parametrize("write", [write_blender, write_instant_ngp])
def test_the_radiance_field_learns_a_view_that_it_was_not_shown(
    example, scenes, tmp_path, device, write, monkeypatch
):
    budgets = importlib.import_module("torch_nerf").BUDGETS
    monkeypatch.setitem(budgets, "cuda", budgets["cpu"])  # a GPU's grid is too fine for 24 pixels
    path = write(scenes, tmp_path)
    psnr = printed_psnr(example("torch_nerf", path, "--steps", 120, "--device", device))
    truth = scenes.read_scene(path, 100).held_out.colours
    with Image.open(tmp_path / "held_out.png") as written:
        error = np.asarray(written) / 255 - truth
    assert psnr == pytest.approx(-10 * np.log10(np.square(error).mean()), abs=0.1)
    assert psnr > -10 * np.log10(truth.var(axis=(0, 1)).mean()) + 4  # than the best flat colour


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        ("[1", "is no transforms.json"),
        ("{}", "lacks the key 'frames'"),
        ('{"frames": [{"file_path": "a"}]}', "no picture that exists"),
    ],
)
def test_a_bad_scene_gets_a_message(example, tmp_path, capsys, contents, message):
    if contents:
        (tmp_path / "transforms.json").write_text(contents)
    with pytest.raises(SystemExit, match="2"):
        example("torch_nerf", tmp_path, "--device", "cpu")
    assert message in capsys.readouterr().err


def test_two_ranks_train_the_built_in_scene_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLES / "torch_nerf.py", "--steps=60", "--max-side=16", "--device=cpu"]
    paths = [str(Path(ngpnet.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    loopback = socket.if_indextoname(1)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": loopback,
    }
    result = subprocess.run(
        torchrun + script, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "2 x 256 rays a step" in result.stdout
    assert result.stdout.count("PSNR") == 1
    assert printed_psnr(result.stdout) > 14  # about 9 at the start
