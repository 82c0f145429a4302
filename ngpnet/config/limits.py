"""The largest configs and files that are accepted. A later version may only raise these."""

MAX_PARAMS = 2**31 - 1
MAX_INPUTS = 4096
MAX_OUTPUTS = 4096
MAX_ENCODED_WIDTH = 4096
MAX_COLUMNS = 16384  # the encoded width, plus the operands of every Sum and Product

MAX_CONTRACTED_INPUTS = 32  # a thread holds them all
MAX_GRID_INPUTS = 7
MAX_FEATURES_PER_LEVEL = 32
MAX_LEVELS = 128
MAX_RESOLUTION = 2**31  # cells are counted in 32-bit signed integers
MAX_FREQUENCIES = 64
MAX_DEGREE = 8

MAX_NEURONS = 1024
MAX_HIDDEN_LAYERS = 128  # so that the widest network's gradient leaves room in 1 GiB of scratch
MAX_LAYERS = MAX_HIDDEN_LAYERS + 1  # of a graph
MAX_SOURCES = 16  # of a graph's layer, and of its outputs
MAX_LAYER_INPUTS = 8192
MAX_WEIGHTS = 2**27  # of a graph, for the same reason as MAX_HIDDEN_LAYERS

MAX_NESTING = 16
MAX_NESTED_CONFIGS = 256  # in one encoding or optimizer, over all depths
MAX_AVERAGED_SAMPLES = 2**16
MAX_LUMINANCE_OUTPUTS = 64  # on a GPU, where a loss sees this many outputs at once
MAX_HESSIAN_INPUTS = 128  # on a GPU, where each pair of them has launches of its own

MAX_CONFIG_BYTES = 2**20
MAX_PARENTS = 64  # of one of instant-ngp's configs
MAX_RECORD_DEPTH = 1000  # of the lists and objects in a checkpoint's JSON
MAX_CHECKPOINT_HEADER_BYTES = 2**23  # a level takes 300 bytes, and there are at most MAX_COLUMNS
# Once expanded: room for Adam's state as JSON text, and for instant-ngp's density grid and cameras.
MAX_SNAPSHOT_BYTES_PER_PARAM = 128
MAX_SNAPSHOT_OTHER_BYTES = 2**26
# Weights hardly compress, so a real snapshot stays below this even if all else in it is zeros.
MAX_SNAPSHOT_EXPANSION = 32  # times the file's size, plus MAX_SNAPSHOT_OTHER_BYTES
