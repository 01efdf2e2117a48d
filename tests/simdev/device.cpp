// Registers the device with torch, and gives Python its controls. Needs no Python headers.
#include "autocast.h"
#include "kernels.h"

using namespace sim;

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)
REGISTER_ALLOCATOR(kSim, &device_allocator)

template <void (*kernel)(const OperatorHandle&, Stack*)>
static torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

static void register_kernels(const std::string& kind, const std::vector<std::string>& operators) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static const std::map<std::string, torch::CppFunction (*)()> kinds = {
      {"plain", boxed<plain_kernel>},       {"waiting", boxed<waiting_kernel>}, {"metadata", boxed<metadata_kernel>},
      {"indexing", boxed<indexing_kernel>}, {"cat", boxed<cat_kernel>},         {"foreach", boxed<foreach_kernel>},
      {"fused", boxed<fused_optimizer_kernel>},
  };
  for (const std::string& name : operators) library.impl(name.c_str(), kinds.at(kind)());
}

TORCH_LIBRARY(sim, library) {
  library.def("host(Tensor tensor) -> Tensor", &host);
  library.def("register_kernels", [](std::string kind, std::vector<std::string> names) { register_kernels(kind, names); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("launch", [](std::string name, int64_t times) { timeline.launch(name, times); });
  library.def("complete", [] { timeline.complete(); });
  library.def("set_lagging", [](bool lagging) { timeline.set_lagging(lagging); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &sim::empty);
  library.impl("empty_strided", &sim::empty_strided);
  library.impl("_copy_from", &copy_from);
  library.impl("record_stream", [](Tensor&, Stream) {});
}

// These flags are resolved by a copy, so the copy has to take them as they are.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<sim::cpu_fallback>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) { register_autocast(library); }

// What cannot throw is called through ctypes, which no dispatch mode or compiler sees.
extern "C" {
void sim_start(int devices) {
  device_count = std::min(devices, kMaxDevices);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kSim);
}
int sim_device_count() { return device_count; }
void sim_listen(Listener function) { listener = function; }
void sim_set_stuck(bool stuck) { timeline.set_stuck(stuck); }
int sim_is_stuck() { return timeline.is_stuck(); }
int sim_used_devices() { return used_devices; }
void sim_set_sync_debug_mode(int mode) { timeline.sync_debug_mode = mode; }
int sim_get_sync_debug_mode() { return timeline.sync_debug_mode; }
int sim_capture() { return timeline.capture_of(current_streams[current_device]); }
void sim_begin_capture(int stream) { timeline.begin_capture(stream); }
const char* sim_end_capture(int stream) { return timeline.end_capture(stream).c_str(); }
}
