// Device memory, pinned memory and random generators. All of it is really the host's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "timeline.h"

namespace sim {

// As floats these bytes are NaN, so reading what was never written shows.
constexpr int kGarbage = 0xff;

class Heap {
 public:
  void* allocate(size_t bytes) {
    if (!bytes) return nullptr;
    void* block = std::aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "sim out of memory. Tried to allocate ", bytes, " bytes.");
    std::memset(block, kGarbage, bytes);
    std::lock_guard lock(mutex_);
    sizes_[static_cast<char*>(block)] = bytes;
    used_.increase(bytes);
    return block;
  }

  void release(void* block) {
    std::lock_guard lock(mutex_);
    if (auto entry = sizes_.extract(static_cast<char*>(block))) used_.decrease(entry.mapped());
    std::free(block);
  }

  bool holds(const void* address) {
    std::lock_guard lock(mutex_);
    auto after = sizes_.upper_bound(static_cast<const char*>(address));
    return after != sizes_.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }

  c10::CachingDeviceAllocator::DeviceStats stats() {
    std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = used_;
    stats.allocation[0].current = sizes_.size();
    return stats;
  }

  void reset_peak() {
    std::lock_guard lock(mutex_);
    used_.reset_peak();
  }

 private:
  static constexpr size_t kAlignment = 512;
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
  c10::CachingAllocator::Stat used_;
};

inline Heap& device_heap = *new Heap;
inline Heap& pinned_heap = *new Heap;
// A bit for each device on which a real process would now hold a context.
inline std::atomic<int> used_devices = 0;

struct DeviceAllocator final : c10::DeviceAllocator {
  static constexpr size_t kCapacity = size_t(64) << 30;

  c10::DataPtr allocate(size_t bytes) override {
    used_devices |= 1 << current_device;
    void* block = device_heap.allocate(bytes);
    return {block, block, [](void* old) { device_heap.release(old); }, Device(kSim, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return device_heap.stats(); }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { device_heap.reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    return {kCapacity - device_heap.stats().allocated_bytes[0].current, kCapacity};
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = pinned_heap.allocate(bytes);
    return {block, block, [](void* old) { pinned_heap.release(old); }, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

// The CPU's algorithm with a state of its own, so the same seed gives the CPU's numbers.
struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex index) {
    device_ = with_index(Device(kSim, index));
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

inline const at::Generator& default_generator(DeviceIndex index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int each = 0; each < kMaxDevices; ++each) all->push_back(at::make_generator<Generator>(each));
    return all;
  }();
  return generators.at(index < 0 ? current_device : index);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return used_devices >> index & 1; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return pinned_heap.holds(address); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
  }
};

}  // namespace sim
