// The kernels of cupy_nerf.py, which puts its constants before them. A thread has one ray, or one cell of the grid.

// All that changes from step to step is here, on the device, so that one CUDA graph serves every step.
struct Counts {
  int marched, kept;  // samples, which may be more than there is room for
  int rays, step;
};
struct Ray {
  float origin[3], direction[3], colour[3];
};
struct Span {  // a ray's samples
  int first, count;
};
struct Input {  // a row of the field's
  float position[3], direction[3];
};
struct Output {
  float colour[3], density;
};

constexpr int CELLS = GRID * GRID * GRID;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Bits for this thread, step and purpose.
__device__ unsigned long long random_bits(const Counts& counts, int purpose) {
  unsigned long long bits = (8ull * counts.step + purpose) << 32 | thread();
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15ull;
  return bits >> 16;
}
__device__ float uniform(const Counts& counts, int purpose) {
  return (random_bits(counts, purpose) >> 24) / 16777216.f;
}

// Calls visit(input, length) at each step through an occupied cell. Space outside the unit cube is contracted, so that
// the scene's cube fills the field's and the grid's, and steps are longer there.
template <class Visit> __device__ void walk(const Ray& ray, float jitter, const float* grid, Visit visit) {
  float near = NEAR, far = 1e9f;
  for (int d = 0; d < 3; ++d) {
    const float slope = 1.f / (fabsf(ray.direction[d]) > 1e-9f ? ray.direction[d] : 1e-9f);
    const float middle = (.5f - ray.origin[d]) * slope, reach = SIDE / 2 * fabsf(slope);
    near = fmaxf(near, middle - reach), far = fminf(far, middle + reach);
  }
  float depth = near + jitter * STEP;
  for (int step = 0; step < MOST_STEPS && depth < far; ++step) {
    Input input;
    float norm = 1.f;
    for (int d = 0; d < 3; ++d) {
      input.position[d] = 2.f * (ray.origin[d] + depth * ray.direction[d]) - 1.f;
      norm = fmaxf(norm, fabsf(input.position[d]));
    }
    const float scale = (2.f - 1.f / norm) / norm / (4.f - 2.f / SIDE);
    int cell = 0;
    for (int d = 2; d >= 0; --d) {
      input.position[d] = fminf(fmaxf(.5f + scale * input.position[d], 0.f), .99999f);
      input.direction[d] = .5f + .5f * ray.direction[d];
      cell = cell * GRID + int(input.position[d] * GRID);
    }
    if (grid[cell] > LEAST_DENSITY) visit(input, STEP * norm);
    depth += STEP * norm;
  }
}

// Fills `colour`, and returns how many samples are seen before the ray is spent.
__device__ int composite(Span span, const Output* outputs, const float* lengths, float background, float* colour) {
  float light = 1.f;
  int seen = 0;
  for (int c = 0; c < 3; ++c) colour[c] = 0.f;
  for (; seen < span.count && light > 1e-3f; ++seen) {
    const Output output = outputs[span.first + seen];
    const float weight = light * (1.f - expf(-output.density * lengths[span.first + seen]));
    for (int c = 0; c < 3; ++c) colour[c] += weight * output.colour[c];
    light -= weight;
  }
  for (int c = 0; c < 3; ++c) colour[c] += light * background;
  return seen;
}

extern "C" __global__ void draw(const Counts* counts, const Ray* pixels, long long n_pixels, Ray* rays) {
  if (thread() < counts->rays) rays[thread()] = pixels[random_bits(*counts, 0) % n_pixels];
}

// Packs the rays' samples into `inputs`. A ray that finds no room gets a count of -1.
extern "C" __global__ void march(Counts* counts, const Ray* rays, const float* grid, Span* spans, Input* inputs,
                                 float* lengths) {
  if (thread() >= counts->rays) return;
  const Ray ray = rays[thread()];
  const float jitter = counts->step < 0 ? .5f : uniform(*counts, 1);
  int count = 0;
  walk(ray, jitter, grid, [&](const Input&, float) { ++count; });
  int row = atomicAdd(&counts->marched, count);
  const int end = row + count;
  spans[thread()] = {row, end <= MOST_MARCHED ? count : -1};
  if (end > MOST_MARCHED) return;
  walk(ray, jitter, grid, [&](const Input& input, float length) {
    if (row < end) inputs[row] = input, lengths[row++] = length;
  });
}

extern "C" __global__ void shade(const Counts* counts, const Span* spans, const Output* outputs, const float* lengths,
                                 float* colours) {
  if (thread() < counts->rays) composite(spans[thread()], outputs, lengths, 1.f, colours + 3 * thread());
}

// Packs the samples that are seen into `kept`, each with the gradient of the mean squared error by its output.
extern "C" __global__ void differentiate(Counts* counts, const Ray* rays, const Span* spans, const Input* inputs,
                                         const Output* outputs, const float* lengths, Input* kept, Output* gradients,
                                         float* loss) {
  if (thread() >= counts->rays || spans[thread()].count < 0) return;
  const Span span = spans[thread()];
  // A scene that fills more than the unit cube brings its own background, and should hide ours.
  const float background = SIDE > 1.f ? uniform(*counts, 2) : 1.f;
  float behind[3], error[3], square = 0.f;
  const int seen = composite(span, outputs, lengths, background, behind);
  for (int c = 0; c < 3; ++c) error[c] = behind[c] - rays[thread()].colour[c], square += error[c] * error[c];
  atomicAdd(loss, square / (3 * counts->rays));

  const int first = atomicAdd(&counts->kept, seen);
  const float share = first + seen <= MOST_KEPT ? 2.f / (3 * counts->rays) : 0.f;
  float light = 1.f;
  for (int i = 0; i < seen && first + i < MOST_KEPT; ++i) {
    const Output output = outputs[span.first + i];
    const float length = lengths[span.first + i], weight = light * (1.f - expf(-output.density * length));
    light -= weight;
    Output gradient = {};
    for (int c = 0; c < 3; ++c) {
      behind[c] -= weight * output.colour[c];
      gradient.colour[c] = share * error[c] * weight;
      gradient.density += share * error[c] * length * (light * output.colour[c] - behind[c]);
    }
    kept[first + i] = inputs[span.first + i], gradients[first + i] = gradient;
  }
}

// Each step measures the density at a point in each of the next `PROBES` cells.
__device__ int probed_cell(const Counts& counts) { return counts.step % (CELLS / PROBES) * PROBES + thread(); }

extern "C" __global__ void probe(const Counts* counts, Input* inputs) {
  Input input = {};
  for (int d = 0, cell = probed_cell(*counts); d < 3; ++d, cell /= GRID)
    input.position[d] = (cell % GRID + uniform(*counts, 3 + d)) / GRID;
  inputs[thread()] = input;
}

extern "C" __global__ void refresh(const Counts* counts, const Output* outputs, float* grid) {
  float& density = grid[probed_cell(*counts)];
  density = fmaxf(DECAY * density, fminf(outputs[thread()].density, 16.f * LEAST_DENSITY));
}

// Chooses the next step's number of rays, so that its samples nearly fill their buffers.
extern "C" __global__ void advance(Counts* counts) {
  if (thread() > 0) return;
  const float load = fmaxf(float(counts->marched) / MOST_MARCHED, float(counts->kept) / MOST_KEPT);
  const int rays = int(fminf(counts->rays * .93f / fmaxf(load, .5f), MOST_RAYS));
  *counts = {0, 0, rays > 16 ? rays : 16, counts->step + 1};
}
