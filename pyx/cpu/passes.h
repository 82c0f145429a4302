// The passes, from their bindings. Each returns false if it ran out of memory, or if its `poll` stopped it.
#pragma once

#include <cstdint>

#include "bindings.h"  // which setup.py writes
#include "sweep.h"

namespace ngpnet::cpu {

template <class T> T* address(uint64_t binding) { return reinterpret_cast<T*>(uintptr_t(binding)); }

// A call with no results yet.
inline Call read_inputs(const uint64_t* bindings) {
  Call call = {};
  call.n = i64(bindings[BIND_N]);
  if (bindings[BIND_ROW_LIMIT]) call.n = std::clamp<i64>(*address<const int32_t>(bindings[BIND_ROW_LIMIT]), 0, call.n);
  call.parameters.flat = address<const void>(bindings[BIND_PARAMS]);
  call.parameters.active_levels = bindings[BIND_ACTIVE_LEVELS];
  call.x = address<const void>(bindings[BIND_X]);
  call.seed = bindings[BIND_SEED];
  if (bindings[BIND_STATE]) call.seed += *address<const uint64_t>(bindings[BIND_STATE]);
  return call;
}

inline Call read_backward(const uint64_t* bindings) {
  Call call = read_inputs(bindings);
  call.dy = address<const void>(bindings[BIND_DY]);
  call.dx = address<void>(bindings[BIND_DX]);
  call.dparams = address<float>(bindings[BIND_DPARAMS]);
  call.accumulate = bindings[BIND_ACCUMULATE] != 0;
  return call;
}

template <class S> bool run(const Description& field, Call call, float* loss = nullptr) noexcept {
  if (!call.y && !call.differentiates()) return true;
  try {
    std::vector<float> widened;
    call.parameters.network = static_cast<const float*>(call.parameters.flat);
    if (field.param_dtype != Dtype::Float32 && call.n > 0) {
      widened.resize(field.n_network_params);
      with_type(field.param_dtype, [&](auto type) {
        const auto* stored = static_cast<const decltype(type)*>(call.parameters.flat);
        for (size_t i = 0; i < widened.size(); ++i) widened[i] = widen(stored[i]);
      });
      call.parameters.network = widened.data();
    }
    const double mean = Sweep<S>(field, call).run();
    if (loss) *loss = float(mean);
    return !call.interruption || !call.interruption->happened();
  } catch (const std::exception&) {
    return false;
  }
}

inline bool forward(const Description& field, const uint64_t* bindings) noexcept {
  Call call = read_inputs(bindings);
  call.y = address<void>(bindings[BIND_Y]);
  return run<float>(field, call);
}

inline bool backward(const Description& field, const uint64_t* bindings) noexcept {
  return run<float>(field, read_backward(bindings));
}

inline bool double_backward(const Description& field, const uint64_t* bindings) noexcept {
  Call call = read_backward(bindings);
  call.ddx = address<const void>(bindings[BIND_DDX]);
  call.parameters.tangent = address<const float>(bindings[BIND_DDPARAMS]);
  call.y = address<void>(bindings[BIND_DDY]);
  call.dy_tangent = address<const void>(bindings[BIND_DY_TANGENT]);
  return run<Dual<float>>(field, call);
}

inline bool jacobian(const Description& field, const uint64_t* bindings) noexcept {
  Call call = read_inputs(bindings);
  call.y = address<void>(bindings[BIND_Y]);
  call.jacobian = address<float>(bindings[BIND_DX]);
  return run<float>(field, call);
}

inline Objective read_objective(const uint64_t* bindings) {
  const auto floats = [=](Binding binding) { return address<const float>(bindings[binding]); };
  return {floats(BIND_TARGET),
          floats(BIND_PDF),
          floats(BIND_TARGET_GRADIENT),
          {floats(BIND_VALUE_WEIGHTS), u32(bindings[BIND_VALUE_WEIGHT_BITS])},
          {floats(BIND_GRADIENT_WEIGHTS), u32(bindings[BIND_GRADIENT_WEIGHT_BITS])},
          {floats(BIND_EIKONAL_WEIGHTS), u32(bindings[BIND_EIKONAL_WEIGHT_BITS])},
          i64(bindings[BIND_N]),
          floats(BIND_TARGET_LAPLACIAN),
          {floats(BIND_LAPLACIAN_WEIGHTS), u32(bindings[BIND_LAPLACIAN_WEIGHT_BITS])}};
}

inline bool gradient(const Description& field, const uint64_t* bindings, Loss loss, Interruption::Poll poll) noexcept {
  Interruption interruption(poll);
  Call call = read_inputs(bindings);
  call.interruption = &interruption;
  call.dparams = address<float>(bindings[BIND_DPARAMS]);
  call.loss = loss;
  call.objective = read_objective(bindings);
  return run<float>(field, call, address<float>(bindings[BIND_LOSS]));
}

// The Jacobian, and then a dual sweep for each output; kernels/terms.cuh has the formula.
inline bool objective_gradient(const Description& field, const uint64_t* bindings, Loss loss,
                               Interruption::Poll poll) noexcept try {
  const int n_inputs = field.n_input_dims, n_outputs = field.n_output_dims;
  const Objective objective = read_objective(bindings);
  Interruption interruption(poll);
  Call first = read_inputs(bindings);
  first.interruption = &interruption;
  Call dual = first;
  const i64 n = first.n;
  const auto y = uninitialised<float>(n * n_outputs), g = uninitialised<float>(n * n_outputs * n_inputs);
  const auto dy = uninitialised<float>(n), v = uninitialised<float>(n * n_inputs);
  first.y = y.get();
  first.jacobian = g.get();
  if (!run<float>(field, first)) return false;

  dual.ddx = v.get();
  dual.dy_tangent = dy.get();
  dual.dparams = address<float>(bindings[BIND_DPARAMS]);
  double terms[n_loss_terms] = {};
  for (int output = 0; output < n_outputs; ++output) {
    for (i64 row = 0; row < n; ++row) {
      if (row % tile_rows == 0 && interruption.should_stop(0)) return false;
      const auto gradient = [&](int d) { return g[(row * n_outputs + output) * n_inputs + d]; };
      const auto emit = [&](int d, float value) { v[row * n_inputs + d] = value; };
      const auto share =
          objective.evaluate(loss, n_inputs, n_outputs, row, output, &y[row * n_outputs], gradient, emit);
      for (int k = 0; k < n_loss_terms; ++k) terms[k] += share.terms[k];
      dy[row] = share.dy;
    }
    dual.output = output;
    dual.accumulate = output > 0;
    if (!run<Dual<float>>(field, dual)) return false;
  }
  std::copy_n(terms, n_loss_terms, address<float>(bindings[BIND_LOSS]));
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace ngpnet::cpu
