// Counts the bytes that torch allocates on the CPU, where torch itself keeps no statistics.
// Every block still comes from the allocator that was installed before. See cpu_allocator.py.

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <vector>

namespace {

struct Event {
  int64_t time_ns, address, size_bytes;  // The size of a free is negative.
};

struct State {
  std::mutex mutex;
  ska::flat_hash_map<void*, int64_t> sizes;
  std::vector<Event> events;
  int64_t current_bytes = 0, peak_bytes = 0, most_events = 0;
  int users = 0;
  c10::Allocator* inner = nullptr;
};

// It is never destroyed, because tensors are still freed while the process exits.
State& state = *new State;
thread_local bool is_paused = false;
using Lock = std::lock_guard<std::mutex>;

void count(void* address, int64_t size_bytes) {
  state.current_bytes += size_bytes;
  state.peak_bytes = std::max(state.peak_bytes, state.current_bytes);
  if (static_cast<int64_t>(state.events.size()) < state.most_events) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    const int64_t time_ns = std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
    state.events.push_back({time_ns, reinterpret_cast<int64_t>(address), size_bytes});
  }
}

void forget(void* address) {
  if (const auto found = state.sizes.find(address); found != state.sizes.end()) {
    count(address, -found->second);
    state.sizes.erase(found);
  }
}

void release(void* address) {
  {
    Lock lock(state.mutex);
    forget(address);
  }
  state.inner->raw_deleter()(address);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size_bytes) override {
    void* address = state.inner->raw_allocate(size_bytes);
    if (address != nullptr && !is_paused) {
      Lock lock(state.mutex);
      if (state.users > 0) {
        int64_t& known_bytes = state.sizes[address];
        // A block that was resized in place may have been freed unseen.
        if (known_bytes != 0) count(address, -known_bytes);
        known_bytes = size_bytes;
        count(address, size_bytes);
      }
    }
    return {address, address, &release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t size_bytes) const override {
    default_copy_data(target, source, size_bytes);
  }
};

}  // namespace

extern "C" {

// Gives 0 if the present allocator is one that can't be wrapped.
int install() {
  static auto* allocator = [] {
    // A data loader may fork its workers while another thread allocates.
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] {
      state.most_events = 0;
      state.mutex.unlock();
    });
    state.inner = c10::GetCPUAllocator();
    return new CountingAllocator;
  }();
  Lock lock(state.mutex);
  if (state.users == 0) {
    if (c10::GetCPUAllocator() != state.inner || state.inner->raw_deleter() == nullptr) return 0;
    c10::SetCPUAllocator(allocator);
    if (c10::GetCPUAllocator() != allocator) return 0;
  }
  return ++state.users;
}

void uninstall() {
  Lock lock(state.mutex);
  if (--state.users == 0) {
    c10::SetCPUAllocator(state.inner);
    state.sizes.clear();
    state.current_bytes = state.peak_bytes = 0;
  }
}

void set_paused(int paused) { is_paused = paused; }

int64_t current_bytes() {
  Lock lock(state.mutex);
  return state.current_bytes;
}

// Gives the peak since the last call.
int64_t take_peak_bytes() {
  Lock lock(state.mutex);
  const int64_t peak_bytes = state.peak_bytes;
  state.peak_bytes = state.current_bytes;
  return peak_bytes;
}

// Counts a block from elsewhere as if it had been there all along. Gives 0 if it is counted already.
int add_block(void* address, int64_t size_bytes) {
  Lock lock(state.mutex);
  if (!state.sizes.emplace(address, size_bytes).second) return 0;
  state.current_bytes += size_bytes;
  state.peak_bytes += size_bytes;
  return 1;
}

void remove_block(void* address) {
  Lock lock(state.mutex);
  forget(address);
}

// Discards the log, and starts a new one unless `most_events` is 0.
void restart_log(int64_t most_events) {
  Lock lock(state.mutex);
  state.events = std::vector<Event>();
  state.most_events = most_events;
}

// Ends the log, and gives its length. `events` then points to it until it is restarted.
int64_t end_log(const Event** events) {
  Lock lock(state.mutex);
  state.most_events = 0;
  *events = state.events.data();
  return state.events.size();
}
}
