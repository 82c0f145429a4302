"""Steps in CUDA graphs."""

import numpy as np
import pytest

from tests.docs.test_samples import sample_with
from tests.optimizers.trees import TREES
from tests.runtime.graphs import Graph
from tests.training.setups import on_device, small_trainer, smooth_data

pytestmark = pytest.mark.backends("cuda")


@pytest.mark.parametrize("use_pointers", [False, True])
def test_replays_equal_steps(device, use_pointers):
    arrays = on_device(device, *smooth_data(1000)[:2])
    batch = [array.ptr for array in arrays] if use_pointers else arrays
    options = {"n": 1000, "batch_size": 300}
    direct, captured, graph = small_trainer(device), small_trainer(device), Graph(device)
    direct.step(*batch, **options)
    float(captured.step(*batch, **options))

    direct.learning_rate = captured.learning_rate = 0.05
    with graph.capture() as stream:
        loss = captured.step(*batch, **options, stream=stream)
    for rate in (None, 0.02, None):
        if rate:
            direct.learning_rate = captured.learning_rate = rate
        graph.replay()
        assert float(loss) == float(direct.step(*batch, **options))
    np.testing.assert_array_equal(captured.model.get_params(), direct.model.get_params())
    assert captured.steps == 4


def test_a_graph_and_later_steps_leave_each_other_alone(device):
    batch = on_device(device, *smooth_data(1000)[:2])
    direct, captured, graph = small_trainer(device), small_trainer(device), Graph(device)
    with graph.capture() as stream:
        captured.step(*batch, stream=stream)
    large = captured.step(*batch, batch_size=50000)  # outgrows the graph's scratch
    captured.model.synchronize()
    graph.replay()
    assert float(direct.step(*batch, batch_size=50000)) == float(large)
    direct.step(*batch)
    np.testing.assert_array_equal(captured.model.get_params(), direct.model.get_params())


@pytest.mark.parametrize("tree", ["instant_ngp", "everything"])
def test_replays_follow_an_optimizers_schedules(device, tree):
    batch, graph = on_device(device, *smooth_data(1000)[:2]), Graph(device)
    direct, captured = (small_trainer(device, optimizer=TREES[tree]) for _ in range(2))
    direct.step(*batch)
    float(captured.step(*batch))
    with graph.capture() as stream:
        captured.step(*batch, stream=stream)
    for _ in range(12):
        graph.replay()
        direct.step(*batch)
    np.testing.assert_array_equal(captured.model.get_params(), direct.model.get_params())
    np.testing.assert_array_equal(*(t.model.inference_params.numpy() for t in (captured, direct)))


def test_an_upload_is_not_captured(device):
    trainer, graph = small_trainer(device), Graph(device)
    with graph.capture() as stream, pytest.raises(ValueError, match="cannot be captured"):
        trainer.step(*smooth_data(10)[:2], stream=stream)


def test_the_manuals_recipe_for_cupy(device):
    cupy = pytest.importorskip("cupy")
    x, target = map(cupy.asarray, smooth_data(1000)[:2])
    cupy.cuda.Device().synchronize()
    direct, captured = small_trainer(device), small_trainer(device)
    names = {"cupy": cupy, "trainer": captured, "x": x, "target": target}
    exec(sample_with("training.md", "begin_capture("), names)
    for _ in range(101):
        loss = direct.step(x, target, batch_size=2**14)
    assert float(names["loss"]) == float(loss)
    assert captured.steps == 101
    np.testing.assert_array_equal(captured.model.get_params(), direct.model.get_params())


@pytest.mark.parametrize("non_blocking", [True, False])
def test_cupys_capture_outlives_a_step_without_its_stream(device, non_blocking):
    cupy = pytest.importorskip("cupy")
    x, target = map(cupy.asarray, smooth_data(1000)[:2])
    direct, captured = small_trainer(device), small_trainer(device)
    assert float(direct.step(x, target)) == float(captured.step(x, target))
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="stream="):
                captured.step(x, target)
            loss = captured.step(x, target, stream=stream.ptr)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
    assert float(loss) == float(direct.step(x, target))
    assert captured.steps == 2


def test_torchs_capture_outlives_a_step_without_its_stream(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    x, target = (torch.from_numpy(array).cuda() for array in smooth_data(1000)[:2])
    direct, captured, graph = small_trainer(device), small_trainer(device), torch.cuda.CUDAGraph()
    assert float(direct.step(x, target)) == float(captured.step(x, target))
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="stream="):
            captured.step(x, target)
        loss = captured.step(x, target, stream=torch.cuda.current_stream().cuda_stream)
    graph.replay()
    assert float(loss) == float(direct.step(x, target))
    assert captured.steps == 2
