"""A PyTorch program, written against 0c5f594. Each part returns its results by name.

Its imports include all that the `tinycudann` shim of that commit takes from ngpnet.
"""

import json

import torch

import ngpnet.torch as tcnn
from ngpnet.operators import feconv_tables
from ngpnet.torch import Encoding, Module, Network, NetworkWithInputEncoding, native
from ngpnet.torch.native import free_temporary_memory, rtc_set_cache_dir, supports_jit_fusion
from tests.released.program import GRID, MLP, OCCUPANCY, OFFSETS, N, uniform


def tensor(device, *shape):
    return torch.from_numpy(uniform(*shape)).to(device).requires_grad_()


def made_modules(device):
    """Each kind of module, and between them every option."""
    encoding = Encoding(3, encoding_config=GRID, seed=1, dtype=torch.float32, device=device)
    network = Network(3, 2, network_config=MLP, seed=2, precision=torch.float32, device=device)
    tcnn.set_defaults(precision="float32", third_order="detach")
    field = NetworkWithInputEncoding(
        n_input_dims=3,
        n_output_dims=2,
        encoding_config=GRID,
        network_config=MLP,
        seed=3,
        output_dtype="float32",
        legacy_indexing=True,
        device=device,
    )
    tcnn.set_defaults(precision=None, third_order=None)
    field.active_levels, field.jit_fusion = 2, True
    modules = {"encoding": encoding, "network": network, "field": field}
    for module in modules.values():
        module.load_state_dict({"params": tensor(device, len(module.params)) - 0.5})
    return modules


def use(modules, device):
    """Describes each module, and differentiates it twice."""
    results = {}
    for name, module in modules.items():
        assert isinstance(module, Module)
        x = tensor(device, N, 3)
        y = module(x)
        (normals,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.square().sum() + normals.square().sum()).backward()
        views = module.named_views(flat=module.params.grad)
        facts = {
            "attributes": [
                str(getattr(module, attribute))
                for attribute in (
                    *("n_input_dims", "n_output_dims", "seed", "dtype", "loss_scale"),
                    *("active_levels", "third_order", "jit_fusion"),
                )
            ],
            "config": json.dumps(module.field.config, sort_keys=True),
            "hyperparams": json.dumps(module.native_tcnn_module.hyperparams(), sort_keys=True),
            "keys": [*module.state_dict(), *views],
            "y": y,
            "dx": x.grad,
            "dparams": module.params.grad,
            "through_a_model": tcnn.from_model(module.to_model(), device=device)(x),
        }
        results |= {f"{name}.{fact}": value for fact, value in facts.items()}
    return as_numpy(results)


def made_extension():
    """An object of what tiny-cuda-nn's users reach as `tinycudann.modules._C`."""
    return native.create_encoding(3, GRID, native.Precision.Fp32)


def extension(module, device):
    assert (tcnn.free_temporary_memory, tcnn.supports_jit_fusion) == (
        free_temporary_memory,
        supports_jit_fusion,
    )
    assert supports_jit_fusion() == torch.cuda.is_available() and callable(rtc_set_cache_dir)
    x, params = tensor(device, N, 3), tensor(device, module.n_params())
    dy = tensor(device, N, module.n_output_dims())
    context, y = module.fwd(x, params)
    dx, dparams = module.bwd(context, x, params, y, dy)
    ddy, _, _ = module.bwd_bwd_input(context, x, params, dx, dy)
    free_temporary_memory()
    constants = [native.batch_size_granularity(), native.default_loss_scale(native.Precision.Fp16)]
    return as_numpy({"y": y, "dx": dx, "dparams": dparams, "ddy": ddy, "constants": constants})


def operators(device):
    x, h = tensor(device, 2, 9, 2), tensor(device, 2, OFFSETS[-1], 2)
    U = tensor(device, 1, 18, 2, 2, 3)
    y = tcnn.hash_sample(x, h, OFFSETS, beta=2, base_res=4, calc_grad=True, mode="grid_hash")
    tables = feconv_tables(OCCUPANCY, 2, 0.3)
    H8types, nodIdx, filters = (torch.from_numpy(table).to(device) for table in tables)
    V = tcnn.feconv(U=U, H8types=H8types, nodIdx=nodIdx, filters=filters)
    (y.square().sum() + V.square().sum()).backward()
    return as_numpy({"y": y, "dx": x.grad, "dh": h.grad, "dU": U.grad})


def as_numpy(results):
    return {k: v.detach().cpu().numpy() if torch.is_tensor(v) else v for k, v in results.items()}
