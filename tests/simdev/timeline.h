// Streams, events, waits and graph capture. Kernels run at once; this file decides when the host may know it.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using c10::StreamId;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;
constexpr StreamId kDefaultStream = 0;

inline int device_count = 8;
inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<StreamId, kMaxDevices> current_streams{};

inline Device with_index(Device device) { return device.has_index() ? device : Device(kSim, current_device); }

// What runs inside one kernel is not counted again.
inline thread_local int kernel_depth = 0;
struct InsideKernel {
  InsideKernel() { ++kernel_depth; }
  ~InsideKernel() { --kernel_depth; }
};

using Listener = void (*)(bool is_wait, const char* name, int times);
inline std::atomic<Listener> listener = nullptr;

// For each captured stream, how much of its work is known to come first.
using Clock = std::map<StreamId, int64_t>;

struct Event {
  int64_t ticket = 0;
  std::chrono::steady_clock::time_point time;
  int64_t capture = 0;
  Clock clock;
};

// One queue for the process: whatever is enqueued takes a ticket, and tickets complete in order.
class Timeline {
 public:
  enum SyncDebugMode { kAllow, kWarn, kError };
  std::atomic<int> sync_debug_mode = kAllow;

  void launch(const std::string& name, int times = 1) {
    if (kernel_depth) return;
    if (Listener tell = listener) tell(false, name.c_str(), times);
    Lock lock(mutex_);
    issue();
    if (StreamId stream = current_streams[current_device]; captured_.count(stream)) ++captured_[stream][stream];
  }

  // The host waits for `ticket`, or for everything.
  void wait(const std::string& name, int64_t ticket = INT64_MAX) {
    if (kernel_depth) return;
    if (Listener tell = listener) tell(true, name.c_str(), 1);
    TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing sim operation: ", name);
    if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing sim operation: ", name);
    {
      Lock lock(mutex_);
      if (capture_) fail_capture("a wait for the device (" + name + ")");
    }
    while (ticket > stuck_after_) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    complete(ticket);
  }

  void complete(int64_t ticket = INT64_MAX) {
    Lock lock(mutex_);
    InsideKernel inside;
    completed_ = std::max(completed_, std::min({ticket, issued_, stuck_after_.load()}));
    while (!deferred_.empty() && deferred_.front().first <= completed_) {
      auto action = std::move(deferred_.front().second);
      deferred_.pop_front();
      action();
    }
  }

  void when_complete(std::function<void()> action) {
    Lock lock(mutex_);
    deferred_.emplace_back(++issued_, std::move(action));
  }

  bool is_behind() const { return lagging_ || is_stuck(); }
  bool is_stuck() const { return stuck_after_ != INT64_MAX; }

  void set_lagging(bool lagging) {
    lagging_ = lagging;
    complete();
  }

  void set_stuck(bool stuck) {
    Lock lock(mutex_);
    stuck_after_ = stuck ? std::min(stuck_after_.load(), issued_) : INT64_MAX;
    complete();
  }

  void record(Event& event, StreamId stream) {
    Lock lock(mutex_);
    bool captured = captured_.count(stream);
    event = {issue(), std::chrono::steady_clock::now(), captured ? capture_ : 0, captured ? captured_[stream] : Clock{}};
  }

  // Of an event, or of everything.
  bool query(const Event* event) {
    Lock lock(mutex_);
    if (capture_) fail_capture("a query of an event or stream");
    TORCH_CHECK(!event || !event->capture, "an event that was recorded in a capture cannot be queried");
    return (event ? event->ticket : issued_) <= completed_;
  }

  void make_stream_wait(StreamId stream, const Event& event) {
    Lock lock(mutex_);
    if (!capture_ || event.capture != capture_) {
      if (captured_.count(stream)) fail_capture("a wait on work from outside the capture");
      return;
    }
    if (stream == kDefaultStream) fail_capture("a dependency of the default stream on captured work");
    Clock& clock = captured_.try_emplace(stream, Clock{{stream, 1}}).first->second;
    for (auto [other, count] : event.clock) clock[other] = std::max(clock[other], count);
  }

  // The number of the capture that `stream` is part of, or 0.
  int64_t capture_of(StreamId stream) {
    Lock lock(mutex_);
    return captured_.count(stream) ? capture_ : 0;
  }

  void begin_capture(StreamId origin) {
    Lock lock(mutex_);
    capture_ = ++captures_;
    capture_error_.clear();
    captured_[origin] = {};
  }

  // Why the capture is invalid, or "".
  const std::string& end_capture(StreamId origin) {
    Lock lock(mutex_);
    for (auto& [stream, clock] : captured_)
      if (capture_error_.empty() && captured_[origin][stream] < clock[stream])
        capture_error_ = "stream " + std::to_string(stream) + " was not joined";
    capture_ = 0;
    captured_.clear();
    return capture_error_;
  }

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;

  int64_t issue() {
    ++issued_;
    if (!is_behind()) completed_ = issued_;
    return issued_;
  }

  // As in CUDA's default mode, any thread can spoil a capture, and catching the error does not mend it.
  void fail_capture(const std::string& what) {
    capture_error_ = what + " is not permitted while a stream is capturing";
    TORCH_CHECK(false, capture_error_);
  }

  std::recursive_mutex mutex_;
  int64_t issued_ = 0, completed_ = 0;
  std::atomic<bool> lagging_ = false;
  std::atomic<int64_t> stuck_after_ = INT64_MAX;
  std::deque<std::pair<int64_t, std::function<void()>>> deferred_;
  int64_t capture_ = 0, captures_ = 0;
  std::map<StreamId, Clock> captured_;
  std::string capture_error_;
};

// Never destroyed: other threads outlive static destructors.
inline Timeline& timeline = *new Timeline;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kSim, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = with_index(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream stream(Device device, StreamId id) { return Stream(Stream::UNSAFE, with_index(device), id); }
  Stream getStream(Device device) const override { return stream(device, current_streams[with_index(device).index()]); }
  Stream getDefaultStream(Device device) const override { return stream(device, kDefaultStream); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> last = kDefaultStream;
    return stream(device, ++last);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return timeline.query(nullptr); }
  // Not marked as an override, since older versions of torch lack it.
  bool isStreamCapturing(const Stream& stream) const { return timeline.capture_of(stream.id()); }
  void synchronizeStream(const Stream&) const override { timeline.wait("stream.synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { timeline.wait("synchronize"); }

  static Event& event(void* handle) { return *static_cast<Event*>(handle); }
  void record(void** handle, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    if (!*handle) *handle = new Event;
    timeline.record(event(*handle), stream.id());
  }
  void destroyEvent(void* handle, const DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }
  void block(void* handle, const Stream& stream) const override {
    if (handle) timeline.make_stream_wait(stream.id(), event(handle));
  }
  bool queryEvent(void* handle) const override { return !handle || timeline.query(&event(handle)); }
  void synchronizeEvent(void* handle) const override {
    if (handle) timeline.wait("event.synchronize", event(handle).ticket);
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(event(end).time - event(start).time).count();
  }
};

}  // namespace sim
