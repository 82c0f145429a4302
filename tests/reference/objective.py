"""A field's Jacobian and Hessian, and the weighted losses on its values and on those."""

import numpy as np

from tests.reference.losses import loss_and_gradient


def jacobian(field, x, params, **options):
    """`[n, outputs, inputs]`."""
    seeds = (np.tile(unit, (len(x), 1)) for unit in np.eye(field.n_output_dims))
    return np.stack([field.backward(x, params, dy, **options)[0] for dy in seeds], axis=1)


def hessian(field, x, params, **options):
    """`[n, outputs, inputs, inputs]`."""
    axes, dy = _axes(x), np.zeros((len(x), field.n_output_dims))
    rows = [[field.triple_backward(x, params, dy, u, v, **options)[2] for v in axes] for u in axes]
    return np.transpose(rows, (2, 3, 0, 1))


def laplacian_term(field, params, x, target, weights, **options):
    """The term and its gradient."""

    def summed(dy, result):
        return sum(field.triple_backward(x, params, dy, u, u, **options)[result] for u in _axes(x))

    laplacian = summed(np.zeros((len(x), field.n_output_dims)), 2)
    weights = np.broadcast_to(weights, len(x)).astype(float)[:, None] / laplacian.size
    error = np.where(weights != 0, laplacian - np.reshape(target, laplacian.shape), 0)
    return np.sum(weights * error**2), summed(2 * weights * error, 1)


def objective(field, params, loss, x, target, target_gradient, weights, pdf=None, **options):
    """The three terms, and the gradient of their sum. Each weight is a number or `[n]`."""
    y, g = field.forward(x, params, **options), jacobian(field, x, params, **options)
    w_value, w_gradient, w_eikonal = (np.broadcast_to(w, len(x)).astype(float) for w in weights)

    value, dy = 0.0, np.zeros_like(y)
    for row in np.flatnonzero(w_value):
        alone = slice(row, row + 1)
        term, slope = loss_and_gradient(loss, y[alone], target[alone], _rows(pdf, alone))
        value, dy[row] = value + w_value[row] * term / len(x), w_value[row] * slope[0] / len(x)

    w_gradient, w_eikonal = w_gradient[:, None, None] / y.size, w_eikonal[:, None, None] / y.size
    error = np.where(w_gradient != 0, g - np.reshape(target_gradient, g.shape), 0)
    norm = np.linalg.norm(g, axis=2, keepdims=True)
    terms = value, np.sum(w_gradient * error**2), np.sum(w_eikonal * (norm - 1) ** 2)
    dg = 2 * w_gradient * error + 2 * w_eikonal * (norm - 1) * g / np.where(norm > 0, norm, 1)

    dparams = field.backward(x, params, dy, **options)[1]
    for output, unit in enumerate(np.eye(field.n_output_dims)):
        seed = np.tile(unit, (len(x), 1))
        dparams += field.double_backward(x, params, seed, ddx=dg[:, output], **options)[1]
    return terms, dparams


def _axes(x):
    return [np.tile(unit, (len(x), 1)) for unit in np.eye(x.shape[1])]


def _rows(array, rows):
    return None if array is None else array[rows]
