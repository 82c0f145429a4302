"""The multiresolution grid. Stochastic interpolation is left exact, which is its expectation."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from tests.reference.hashes import hash_vertices
from tests.reference.numbers import round_up

PER_AXIS = ("base_resolution", "per_level_scale", "max_resolution")


def single(value):
    return float(np.float32(value))


@dataclass(frozen=True)
class Level:
    scales: np.ndarray  # one for each axis
    resolutions: list[int]
    size: int  # entries
    span: slice  # of the grid's parameters


class Grid:
    pad_value, pads_in_front = 0.0, False

    def __init__(self, n_inputs, config):
        implied = {"densegrid": "dense", "tiledgrid": "tiled"}.get(config["otype"].lower(), "hash")
        self.n_inputs = n_inputs
        self.type = config.get("type", implied).lower()
        self.hash = config.get("hash", "CoherentPrime").lower()
        self.interpolation = config.get("interpolation", "Linear").lower()
        self.clamp = config.get("boundary", "wrap").lower() == "clamp"
        self.aligned = config.get("align_corners", False)
        self.legacy = config.get("legacy_indexing", False)
        self.alignment = self.n_features = config.get("n_features_per_level", 2)
        self.width = config.get("n_features", config.get("n_grid_features"))
        self.width = self.width or config.get("n_levels", 16) * self.n_features
        self.levels = list(self._level_table(config, self.width // self.n_features))
        self.n_params = self.levels[-1].span.stop
        self.blocks = [(f"level {i}", level.span) for i, level in enumerate(self.levels)]

    def _level_table(self, config, n_levels):
        def of_axis(d):
            return {k: v[d] if k in PER_AXIS and np.ndim(v) else v for k, v in config.items()}

        axes = [{"base_resolution": 16} | of_axis(d) for d in range(self.n_inputs)]
        tile = math.prod(axis["base_resolution"] for axis in axes)
        most = {"hash": 2 ** config.get("log2_hashmap_size", 19), "dense": 2**31}
        start = 0
        for level in range(n_levels):
            scales = [self._scale(axis, level, n_levels) for axis in axes]
            resolutions = [math.ceil(scale) + 1 for scale in scales]
            size = min(round_up(math.prod(resolutions), 8), 2**31, most.get(self.type, tile))
            span = slice(start, start + size * self.n_features)
            yield Level(np.array(scales, float), resolutions, size, span)
            start = span.stop

    def _scale(self, axis, level, n_levels):
        base, growth, steps = axis["base_resolution"], 2, max(n_levels - 1, 1)
        if "max_resolution" in axis:
            growth = (axis["max_resolution"] / base) ** (1 / steps)
        elif self.type == "dense":
            growth = math.exp(single(single(math.log(single(256 / base))) / steps))
        growth = axis.get("per_level_scale", growth)
        if self.aligned:
            return round(base * growth**level) - 1
        octaves = single(math.log2(single(growth)))
        return single(single(single(2 ** single(level * octaves)) * base) - 1)

    def face_clearance(self, x):
        distances = [abs(x), abs(x - 1)] if self.clamp else []
        for level in self.levels:
            position = level.scales * x + (0 if self.aligned else 0.5)
            distances.append(abs(position - np.round(position)) / np.maximum(level.scales, 1e-9))
        return np.min(distances, axis=(0, 2))

    def entries(self, level, vertices):
        """The rows of a level's table that hold the uint32 `[n, axes]` vertices."""
        index, volume = np.zeros(len(vertices), np.uint32), 1
        if self.legacy or math.prod(level.resolutions) < 2**32:
            for coordinates, resolution in zip(vertices.T, level.resolutions, strict=True):
                if self.legacy and volume > level.size:
                    break
                index += coordinates * np.uint32(volume)
                volume = volume * resolution % 2**32
        else:
            volume = 2**32 - 1
        if self.type == "hash" and level.size < volume:
            index = hash_vertices(self.hash, vertices)
        return index % level.size

    def corners(self, level, x, options):
        """Yields each corner's entries `[n]`, and its weight and slope on each axis `[n, axes]`."""
        x = np.asfortranarray(x)  # products over the axes are far faster so
        inside = (x.real >= 0) & (x.real <= 1) if self.clamp else np.ones_like(x, bool)
        if self.clamp and self.aligned:
            inside = (x.real > 0) & (x.real < 1)
        position = level.scales * np.where(inside, x, np.clip(x.real, 0, 1))
        position = position + (0 if self.aligned else 0.5)
        exact = position.real
        rounded = exact.astype(np.float32).astype(float) if options.round_positions else exact
        if options.cells is not None:
            exact, rounded = options.cells.setdefault(id(level), (exact, rounded))
        position, floor = position - exact + rounded, np.floor(rounded)
        cell, r = floor.astype(np.int32).view(np.uint32), position - floor
        if self.interpolation == "nearest":
            yield self.entries(level, cell), np.ones_like(r), np.zeros_like(r)
            return
        upper, slope = (r, 1) if self.interpolation == "linear" else smoothstep(r)
        lower, slope = 1 - upper, slope * level.scales * inside
        for corner in itertools.product((False, True), repeat=self.n_inputs):
            entries = self.entries(level, cell + np.array(corner, np.uint32))
            yield entries, np.where(corner, upper, lower), np.where(corner, slope, -slope)

    def evaluate(self, x, params, options):
        def visits():
            for i, level in enumerate(self.levels[: options.active_levels]):
                columns = slice(i * self.n_features, (i + 1) * self.n_features)
                table = params[level.span].reshape(-1, self.n_features)
                for corner in self.corners(level, x, options):
                    yield level, columns, table, *corner

        def pull_back(dy, dparams):
            dx = np.zeros_like(x)
            for level, columns, table, entries, weights, slopes in visits():
                shares = weights.prod(axis=1, keepdims=True) * dy[:, columns]
                for feature, share in enumerate(shares.T):
                    np.add.at(dparams[level.span][feature :: self.n_features], entries, share)
                along_dy = (table[entries] * dy[:, columns]).sum(axis=1)
                for axis in range(self.n_inputs):
                    others = math.prod(w for d, w in enumerate(weights.T) if d != axis)
                    dx[:, axis] += slopes[:, axis] * others * along_dy
            return dx

        y = np.zeros((len(x), self.width), x.dtype)
        for _, columns, table, entries, weights, _ in visits():
            y[:, columns] += weights.prod(axis=1, keepdims=True) * table[entries]
        return y, pull_back


def smoothstep(r):
    return r * r * (3 - 2 * r), 6 * r * (1 - r)
