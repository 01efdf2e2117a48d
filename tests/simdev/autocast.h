// Autocast, by CUDA's lists of operators.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "kernels.h"

namespace sim {

enum class Cast { kLower, kFloat, kWidest };

template <Cast cast>
void autocast_kernel(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  size_t count = op.schema().arguments().size();
  at::ScalarType dtype = cast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kSim);
  if (cast == Cast::kWidest)
    map_tensors(stack, count, [&](const Tensor& tensor) {
      if (on_device(tensor) && tensor.scalar_type() == at::kFloat) dtype = at::kFloat;
      return tensor;
    });
  map_tensors(stack, count, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSim); });
  op.callBoxed(stack);
}

template <Cast cast>
void register_autocast(torch::Library& library, std::initializer_list<std::pair<std::string, std::string>> operators) {
  for (auto& [name, overload] : operators)
    library.impl((overload.empty() ? name : name + "." + overload).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&autocast_kernel<cast>>());
}

inline void register_autocast(torch::Library& library) {
#define NAME_AND_OVERLOAD(name, ...) {#name, #__VA_ARGS__},
  register_autocast<Cast::kLower>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME_AND_OVERLOAD)});
  register_autocast<Cast::kFloat>(library, {AT_FORALL_FP32(NAME_AND_OVERLOAD)});
  register_autocast<Cast::kFloat>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME_AND_OVERLOAD)});
  register_autocast<Cast::kWidest>(library, {AT_FORALL_PROMOTE(NAME_AND_OVERLOAD)});
#undef NAME_AND_OVERLOAD
}

}  // namespace sim
