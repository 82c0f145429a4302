"""Cases that span what a config can say, for the checks of each order."""

from tests.field.cases import EVERY_LEVEL_KIND, Case, composite, formula, grid, mlp, planes, reading

ACTIVATIONS = (
    *("None", "ReLU", "LeakyReLU", "SiLU", "Exponential"),
    *("Sine", "Sigmoid", "Tanh", "Squareplus", "Softplus", "TruncExp"),
)

IDENTITY = formula("Identity", scale=2.0, offset=-1.0)
FREQUENCY = formula("Frequency", n_frequencies=5)
TRIANGLE = formula("TriangleWave", n_frequencies=5)
BLOB = formula("OneBlob", n_bins=8)
HARMONICS = formula("SphericalHarmonics", degree=3)
SMOOTH_GRID = grid(interpolation="Smoothstep")
# Padding in front of the harmonics, between children and at the end.
MIXTURE = composite(reading(3, HARMONICS), reading(2, grid(3, 4)), reading(1, BLOB), IDENTITY)
MODULATED = composite(reading(1, BLOB, 1), reading(2, SMOOTH_GRID, 0), reduction="Product")
NESTED = composite(reading(1, IDENTITY), reading(2, MODULATED))

FORMULAS = (
    Case("identity", 5, IDENTITY, precision="float32"),
    Case("frequency", 3, formula("Frequency"), precision="float32"),
    Case("triangle_wave", 3, TRIANGLE, precision="float32"),
    Case("one_blob", 2, formula("OneBlob", n_bins=64), precision="float32"),
    Case("harmonics_8", 3, formula("SphericalHarmonics", degree=8), precision="float32"),
    Case("frequency_mlp", 3, FREQUENCY, mlp(64, 2), 4, "sm_90"),
    Case("nrc_mlp", 10, formula("NRC", n_frequencies=4), mlp(32, 1, "Tanh"), 3),
    Case("harmonics_mlp", 3, HARMONICS, mlp(16, 1, "SiLU"), 3),
    Case("empty_mlp", 2, composite(reading(1, formula("Empty")), BLOB), mlp(16, 1, "Tanh"), 3),
)

COMPOSITES = (
    Case("mixture", 8, MIXTURE),
    Case("mixture_mlp", 8, MIXTURE, mlp(32, 1, "Softplus"), 3, "sm_86"),
    Case("sum_of_planes", 4, planes("Sum"), mlp(16, 1), 2),
    Case("product_of_planes", 4, planes("Product"), mlp(16, 1, "Tanh"), 2, "sm_75"),
    Case("nested_with_unused_input", 4, NESTED, precision="float32"),
)

GRID_KINDS = (
    Case("smoothstep", 3, {**EVERY_LEVEL_KIND, "interpolation": "Smoothstep"}, card="sm_90"),
    Case("nearest", 3, {**EVERY_LEVEL_KIND, "interpolation": "Nearest"}),
    Case("dense", 3, grid(3, 4, base=5, growth=3, type="Dense")),
    Case("tiled", 3, grid(4, base=7, growth=2, type="Tiled")),  # 343 entries a level
    Case("1d", 1, grid(6, 2, 16, 16, 6)),
    Case("4d", 4, grid(4, 1, 16, 3, 2.2, interpolation="Smoothstep")),
    Case("7d", 7, grid(2, 2, 12, 3, 2)),
)

# Each activation is once hidden and once at the output, with and without biases.
ACTIVATED = tuple(
    Case(
        f"{hidden}_then_{output}",
        6,
        None,
        mlp(32, 2, hidden, output, bias=i % 2 == 0),
        5,
        {"SiLU": "sm_90"}.get(hidden),
    )
    for i, (hidden, output) in enumerate(
        zip(ACTIVATIONS, ACTIVATIONS[3:] + ACTIVATIONS[:3], strict=True)
    )
)

SETTINGS = (
    Case("sharp_softplus", 6, None, mlp(32, 1, "Softplus", softplus_sharpness=25), 5),
    Case("siren", 6, None, mlp(32, 2, "Sine", sine_frequency=30, bias=True), 5),
)

SHAPES = (
    Case("no_hidden_layers", 3, grid(), mlp(64, 0, output="Sigmoid", bias=True), 5),
    Case("width_50", 9, None, mlp(50, 2, "Softplus", bias=True), 3, "sm_75"),
    Case("width_128_deep", 3, grid(), mlp(128, 4, "Tanh", bias=True), 3),
    Case("width_256", 3, grid(), mlp(256, 2, bias=True), 4, "sm_86"),
    Case("width_1024", 3, FREQUENCY, mlp(1024, 2, "SiLU"), 3),
    Case("wide_input", 600, None, mlp(64, 1, "Tanh"), 3),
    Case("odd_rows", 35, IDENTITY, mlp(32, 1, "Softplus", bias=True), 19, "sm_90"),
    Case("odd_wide_rows", 131, None, mlp(256, 1, "Softplus", bias=True), 257, "sm_86"),
    Case("mostly_input", 270, None, mlp(16, 1, "Softplus", bias=True), 1, "sm_90"),
    Case("wide_output", 3, grid(), mlp(64, 1, output="Sigmoid"), 515),
)

PRECISIONS = (
    Case("bfloat16_grid", 3, EVERY_LEVEL_KIND, precision="bfloat16"),
    Case("bfloat16_field", 3, grid(), mlp(64, 2, bias=True), 3, "sm_90", "bfloat16"),
    Case("bfloat16_wide", 5, None, mlp(200, 2, "Softplus"), 3, precision="bfloat16"),
    Case("float32_grid", 3, EVERY_LEVEL_KIND, card="sm_86", precision="float32"),
    Case("float32_field", 3, SMOOTH_GRID, mlp(64, 2, "Softplus", bias=True), 3, None, "float32"),
    Case("float32_wide", 5, None, mlp(200, 2), 3, precision="float32"),
    Case("float32_ragged", 19, None, mlp(75, 2, "Softplus", bias=True), 83, "sm_90", "float32"),
    Case("float32_narrow", 19, None, mlp(24, 2, "Tanh", bias=True), 5, "sm_86", "float32"),
    Case("float32_long_sums", 39, None, mlp(512, 8, "Softplus", bias=True), 257, None, "float32"),
)

VOCABULARY = (*FORMULAS, *COMPOSITES, *GRID_KINDS, *ACTIVATED, *SETTINGS, *SHAPES, *PRECISIONS)

# Its first level is summed directly, and the others in bins.
FINE_GRID = grid(3, 2, 17, 16, max_resolution=8192, interpolation="Smoothstep")
FINE = Case("fine", 3, FINE_GRID, mlp(32, 1, "Tanh", bias=True), 2, "sm_90")
