// Operators: the CPU's kernels, run on the device's memory, with CUDA's checks and CUDA's count of launches.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ForeachUtils.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace sim {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1), kCpuKeys(c10::DispatchKey::CPU);

inline bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kSim; }
inline std::string name_of(const OperatorHandle& op) { return op.schema().name().substr(strlen("aten::")); }
inline int batches(size_t count, size_t size) { return (count + size - 1) / size; }

inline c10::ArrayRef<IValue> arguments(const OperatorHandle& op, Stack* stack) {
  return torch::jit::last(*stack, op.schema().arguments().size());
}

// Replaces each tensor in the last `count` values, those in lists too.
inline void map_tensors(Stack* stack, size_t count, const std::function<Tensor(const Tensor&)>& change) {
  std::function<IValue(const IValue&)> map = [&](const IValue& value) -> IValue {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, map(list.get(i)));
    return list;
  };
  for (auto value = stack->end() - count; value != stack->end(); ++value) *value = map(*value);
}

inline Tensor view_of(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// The same memory as a CPU tensor.
inline Tensor host(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr data(owner->mutable_data(), owner, [](void* old) { delete static_cast<c10::Storage*>(old); }, c10::kCPU);
  return view_of({{}, owner->nbytes(), std::move(data), c10::GetCPUAllocator(), true}, kCpuKeys, tensor);
}

inline Tensor copy_to_current_device(const Tensor& tensor) {
  c10::Storage storage({}, tensor.storage().nbytes(), &device_allocator, true);
  if (storage.nbytes()) std::memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  return view_of(std::move(storage), kSimKeys, tensor);
}

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, kSimKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kSimKeys, c10::dtype_or_default(dtype));
}

inline Tensor bytes_of(const Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
}

inline Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  bool crosses = from.is_cpu() || to.is_cpu();
  std::string name = !crosses ? "copy_" : to.is_cpu() ? "copy to host" : "copy to device";
  if (crosses && !non_blocking) {
    timeline.wait(name);
  } else if (crosses && !pinned_heap.holds((to.is_cpu() ? to : from).const_data_ptr())) {
    timeline.wait(name + " (pageable)");
  } else {
    timeline.launch(name);
    if (crosses && timeline.is_behind() && !kernel_depth) {
      // `variable_data` has a version counter of its own, so autograd does not see the late write.
      Tensor pinned = (to.is_cpu() ? to : from).variable_data(), values = host(from).detach().clone();
      if (to.is_cpu()) {
        timeline.when_complete([=] { c10::InferenceMode any_tensor; pinned.copy_(values); });
        pinned.copy_(bytes_of(pinned).fill_(kGarbage).view(pinned.scalar_type()).view(pinned.sizes()));
        return to;
      }
      timeline.when_complete([=] {
        TORCH_CHECK(bytes_of(pinned).equal(bytes_of(values)), "pinned memory was written while it was being copied");
      });
    }
  }
  host(to).copy_(host(from));
  return to;
}

// The CPU's kernels draw from its default generator, which is lent the device's state meanwhile.
class LentGenerator {
 public:
  explicit LentGenerator(at::Generator device) : device_(std::move(device)), saved_(cpu_.get_state()) {
    cpu_.set_state(device_.get_state());
  }
  ~LentGenerator() {
    device_.set_state(cpu_.get_state());
    cpu_.set_state(saved_);
  }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator(), device_;
  Tensor saved_;
};

inline bool takes_indices(const OperatorHandle& op) {
  return op.schema().name() == "aten::index" || op.schema().name() == "aten::_index_put_impl_";
}

inline void run_on_host(const OperatorHandle& op, Stack* stack) {
  InsideKernel inside;
  size_t count = op.schema().arguments().size();
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  for (auto value = stack->end() - count; value != stack->end(); ++value) {
    if (value->isDevice()) device = with_index(std::exchange(*value, Device(c10::kCPU)).toDevice());
    if (value->isGenerator()) generator = std::exchange(*value, IValue()).toGenerator();
  }
  TORCH_CHECK(!generator || generator->device().type() == kSim, "Expected a 'sim' device type for generator");

  struct Alias { Tensor original, on_host; };
  std::vector<Alias> aliases;
  map_tensors(stack, count, [&](const Tensor& tensor) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || takes_indices(op))) return tensor;
    if (!device && on_device(tensor)) device = tensor.device();
    TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but ", name_of(op),
                " got one on ", tensor.device(), " and one elsewhere");
    return aliases.emplace_back(Alias{tensor, host(tensor)}).on_host;
  });
  c10::OptionalDeviceGuard guard(device);
  {
    std::optional<LentGenerator> lent;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) lent.emplace(generator.value_or(default_generator(-1)));
    op.redispatchBoxed(kCpuKeys, stack);
  }
  for (auto& [original, on_host] : aliases) {  // An `out` argument may have been resized.
    if (on_host.storage().data() != original.storage().data())
      original.unsafeGetTensorImpl()->set_storage_keep_dtype(copy_to_current_device(on_host).storage());
    if (on_host.sizes() != original.sizes())
      original.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
  }
  map_tensors(stack, op.schema().returns().size(), [&](const Tensor& result) {
    for (auto& [original, on_host] : aliases)
      if (result.is_same(on_host)) return original;
    return copy_to_current_device(result);
  });
}

inline void plain_kernel(const OperatorHandle& op, Stack* stack) {
  timeline.launch(name_of(op));
  run_on_host(op, stack);
}

inline void waiting_kernel(const OperatorHandle& op, Stack* stack) {
  timeline.wait(name_of(op) == "_local_scalar_dense" ? "item" : name_of(op));
  run_on_host(op, stack);
}

inline void cpu_fallback(const OperatorHandle& op, Stack* stack) {
  timeline.wait(name_of(op) + " (CPU fallback)");
  run_on_host(op, stack);
}

// Views and the like, whose CPU kernels suit any device.
inline void metadata_kernel(const OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard(arguments(op, stack)[0].toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

// A mask becomes indices through `nonzero`, unless it only selects where one number from the host goes.
inline void indexing_kernel(const OperatorHandle& op, Stack* stack) {
  auto given = arguments(op, stack);
  bool fills = name_of(op) != "index" && given[2].toTensor().is_cpu() && !given[3].toBool();
  for (const IValue& index : given[1].toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) continue;
    if (index.toTensor().is_cpu()) timeline.wait("copy to device");
    else if (index.toTensor().scalar_type() == at::kBool && !fills) timeline.wait("boolean index");
  }
  plain_kernel(op, stack);
}

// CUDA takes 128 contiguous tensors or 64 others in a launch, and copies one by one if types differ.
inline void cat_kernel(const OperatorHandle& op, Stack* stack) {
  auto given = arguments(op, stack);
  auto parts = given[0].toTensorVector();
  size_t batch = 128;
  for (const Tensor& part : parts) {
    if (part.dtype() != (given.back().isTensor() ? given.back().toTensor() : parts[0]).dtype()) batch = 1;
    if (!part.is_contiguous()) batch = std::min<size_t>(batch, 64);
  }
  timeline.launch("cat", batches(parts.size(), batch));
  run_on_host(op, stack);
}

// The launches of CUDA's multi_tensor_apply, or 0 if the lists do not qualify for it.
inline int multi_tensor_launches(const std::vector<std::vector<Tensor>>& lists, size_t depth, bool converts) {
  constexpr size_t kTensorsInLaunch[] = {110, 64, 48, 36, 30};
  for (const auto& list : lists) {
    if (list.empty() || list.size() != lists[0].size()) return 0;
    for (const Tensor& tensor : list)
      if (tensor.device() != lists[0][0].device() || !tensor.is_non_overlapping_and_dense() ||
          tensor.dtype() != (converts ? list : lists[0])[0].dtype())
        return 0;
  }
  if (!at::native::_check_tensors_share_sizes_and_strides(std::vector<at::TensorList>(lists.begin(), lists.end())))
    return 0;
  return batches(lists[0].size(), kTensorsInLaunch[std::min<size_t>(depth, 5) - 1]);
}

// The operator's generic kernel is a loop. It is counted as one only where CUDA would not loop.
inline void foreach_kernel(const OperatorHandle& op, Stack* stack) {
  std::string name = name_of(op);
  bool copies = name == "_foreach_copy_", reduces = name == "_foreach_norm" || name == "_foreach_max";
  auto given = arguments(op, stack);
  std::vector<std::vector<Tensor>> lists;
  for (const IValue& value : given)
    if (value.isTensorList()) lists.push_back(value.toTensorVector());
  int launches = multi_tensor_launches(lists, lists.size() + (name.back() != '_' && !reduces), copies);
  if (launches) {
    const Tensor& first = lists[0][0];
    for (const IValue& value : given)
      if (value.isTensor() && on_device(value.toTensor()) && value.toTensor().dtype() != first.dtype()) launches = 0;
    if (name == "_foreach_norm") {
      double order = given[1].toScalar().toDouble();
      if (!first.is_floating_point() || (order != 1 && order != 2 && order != INFINITY)) launches = 0;
    }
  }
  std::optional<InsideKernel> inside;
  if (launches) {
    timeline.launch(name, launches);
    inside.emplace();
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

inline void fused_optimizer_kernel(const OperatorHandle& op, Stack* stack) {
  auto given = arguments(op, stack);
  std::vector<std::vector<Tensor>> lists;
  for (size_t i = 0; i < given.size(); ++i) {
    const std::string& name = op.schema().arguments()[i].name();
    std::vector<Tensor> tensors;
    if (given[i].isTensorList()) tensors = given[i].toTensorVector();
    if (!tensors.empty() && name != "state_steps") lists.push_back(tensors);
    if (given[i].isTensor() && given[i].toTensor().defined() && name != "lr") tensors = {given[i].toTensor()};
    for (const Tensor& tensor : tensors) TORCH_CHECK(on_device(tensor), name, " must be on the same device as the params");
  }
  int launches = multi_tensor_launches(lists, lists.size(), false);
  TORCH_CHECK(launches, "params, grads and their state must have same dtype, device, and layout");
  timeline.launch(name_of(op), launches);
  run_on_host(op, stack);
}

}  // namespace sim
