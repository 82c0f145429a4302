// Torch operators: a field's mean along rays, the gradient of that by the field's weights, and a training loop.
// The samples never reach Python, and their number never reaches the host.
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <ngpnet.h>
#include <torch/library.h>

#include "rays.h"

namespace {

using at::Tensor;

void check_tensor(const char* name, const Tensor& tensor, const NgpnetApi& api, at::IntArrayRef shape) {
  TORCH_CHECK(tensor.is_cuda() && tensor.get_device() == api.device, name, " must be on the field's GPU");
  TORCH_CHECK(tensor.scalar_type() == at::kFloat && tensor.is_contiguous(), name, " must be contiguous float32");
  TORCH_CHECK(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", but must have ", shape);
}

void check_launch(cudaError_t error) { TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error)); }

// `address` is `field.c_api`.
const NgpnetApi& table_at(int64_t address, const Tensor& params) {
  const NgpnetApi& api = *reinterpret_cast<const NgpnetApi*>(address);
  TORCH_CHECK(api.version >= NGPNET_API_VERSION, "this extension was built for a later ngpnet");
  TORCH_CHECK(api.n_input_dims == 3 && api.n_output_dims == 1, "the field must map 3 inputs to 1 output");
  TORCH_CHECK(api.output_dtype == NGPNET_FLOAT32 && api.param_dtype == NGPNET_FLOAT32,
              "the field's outputs and weights must be float32");
  check_tensor("params", params, api, {api.n_params});
  return api;
}

Samples samples_of(int64_t per_ray, const Tensor& count, const Tensor& rays) {
  return {int(per_ray), int(rays.numel()), count.data_ptr<int>(), rays.data_ptr<int>()};
}

NgpnetArguments arguments_for(const Samples& samples, const Tensor& x, const Tensor& params, cudaStream_t stream) {
  NgpnetArguments call = ngpnet_arguments();
  call.n = samples.capacity;
  call.row_limit = samples.count;
  call.x = x.data_ptr<float>();
  call.params = params.data_ptr<float>();
  call.stream = stream;
  return call;
}

// Returns the means, and then what `backward` needs.
std::tuple<Tensor, Tensor, Tensor, Tensor> forward(int64_t address, int64_t per_ray, const Tensor& params,
                                                   const Tensor& starts, const Tensor& ends) {
  const NgpnetApi& api = table_at(address, params);
  const int64_t n_rays = starts.size(0);
  check_tensor("starts", starts, api, {n_rays, 3});
  check_tensor("ends", ends, api, {n_rays, 3});
  TORCH_CHECK(per_ray > 0 && n_rays <= (1 << 29) / per_ray, "there must be from 1 sample a ray to 2^29 in all");
  const c10::DeviceGuard guard(params.device());
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();

  const int64_t capacity = n_rays * per_ray;
  const auto integers = params.options().dtype(at::kInt);
  const Tensor count = params.new_zeros({1}, integers), rays = params.new_empty({capacity}, integers);
  const Tensor x = params.new_empty({capacity, 3}), y = params.new_empty({capacity});
  const Tensor means = params.new_zeros({n_rays});
  const Samples samples = samples_of(per_ray, count, rays);
  check_launch(make_samples(starts.data_ptr<float>(), ends.data_ptr<float>(), samples, x.data_ptr<float>(), stream));

  NgpnetArguments call = arguments_for(samples, x, params, stream);
  call.y = y.data_ptr<float>();
  TORCH_CHECK(api.forward(api.field, &call) == NGPNET_OK, api.last_error());
  check_launch(average_samples(samples, y.data_ptr<float>(), means.data_ptr<float>(), stream));
  return {means, count, rays, x};
}

Tensor backward(int64_t address, int64_t per_ray, const Tensor& params, const Tensor& count, const Tensor& rays,
                const Tensor& x, const Tensor& dmeans) {
  const NgpnetApi& api = table_at(address, params);
  check_tensor("dmeans", dmeans, api, {rays.numel() / per_ray});
  const c10::DeviceGuard guard(params.device());
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();

  const Samples samples = samples_of(per_ray, count, rays);
  const Tensor dy = params.new_empty({rays.numel()}), dparams = params.new_empty({api.n_params});
  check_launch(spread_gradient(samples, dmeans.data_ptr<float>(), dy.data_ptr<float>(), stream));

  NgpnetArguments call = arguments_for(samples, x, params, stream);
  call.dy = dy.data_ptr<float>();
  call.dparams = dparams.data_ptr<float>();
  TORCH_CHECK(api.backward(api.field, &call) == NGPNET_OK, api.last_error());
  return dparams;
}

// Takes a step for each batch of rays, [n_steps, n_rays, 3], towards its `targets`. Returns the steps' losses.
// `optimizer` is `optimizer.c_api`.
Tensor train(int64_t address, int64_t optimizer, int64_t per_ray, const Tensor& params, const Tensor& starts,
             const Tensor& ends, const Tensor& targets) {
  const NgpnetApi& api = table_at(address, params);
  const NgpnetOptimizerApi& adam = *reinterpret_cast<const NgpnetOptimizerApi*>(optimizer);
  TORCH_CHECK(adam.device == api.device && adam.n_params == api.n_params && adam.n_fields == 1,
              "the optimizer must be for this field");
  check_tensor("targets", targets, api, {starts.size(0), starts.size(1)});
  const c10::DeviceGuard guard(params.device());
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();

  const Tensor losses = params.new_empty({targets.size(0)});
  for (int64_t step = 0; step < targets.size(0); ++step) {
    const auto [means, count, rays, x] = forward(address, per_ray, params, starts[step], ends[step]);
    const Tensor errors = means.sub(targets[step]);
    const Tensor dparams = backward(address, per_ray, params, count, rays, x, errors.mul(2. / errors.numel()));
    TORCH_CHECK(adam.step(adam.optimizer, params.data_ptr<float>(), dparams.data_ptr<float>(), stream) == NGPNET_OK,
                adam.last_error());
    losses[step].copy_(errors.square().mean());
  }
  return losses;
}

}  // namespace

TORCH_LIBRARY(ray_means, library) {
  library.def("forward", &forward);
  library.def("backward", &backward);
  library.def("train", &train);
}
