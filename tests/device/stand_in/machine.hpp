// The state of the stand-in driver. One lock guards all of it.
#pragma once

#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

struct CUstream_st {
  CUcontext context;
  std::deque<std::function<void()>> commands;  // The first may be running.
  std::uint64_t queued = 0, finished = 0;
  std::condition_variable arrived;
};

struct CUctx_st {
  int ordinal;
  std::size_t used = 0;
  CUresult broken = CUDA_SUCCESS;
  std::set<CUcontext> peers;
  std::set<CUstream> streams;
  CUstream legacy = nullptr;
};

struct CUevent_st {
  CUcontext context;
  unsigned flags;
  std::map<CUstream, std::uint64_t> captured;

  [[nodiscard]] bool complete() const {
    for (const auto& [stream, count] : captured) {
      if (stream->finished < count) return false;
    }
    return true;
  }
};

namespace stand_in {

inline constexpr int kDevices = 2;
inline constexpr std::size_t kCapacity = 256 << 20;

struct Range {
  std::size_t size;
  std::byte* bytes;
  CUcontext context;
  bool on_device;
  int commands = 0;  // That are queued on it.
};

struct Fault {
  CUresult code = CUDA_SUCCESS;
  int skip = 0, times = 0;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable progressed;
  pid_t started_in = 0;
  bool paused = false, torn_down = false;
  std::array<CUctx_st, kDevices> contexts{{{0}, {1}}};
  std::map<CUdeviceptr, Range> ranges;
  std::set<CUevent> events;
  std::deque<CUstream_st> streams;
  std::map<std::string, std::int64_t> counts;
  std::map<std::string, Fault> faults;
};

inline Machine& machine() {
  static auto* const one = new Machine;
  return *one;
}

inline thread_local std::array<CUcontext, 8> context_stack;
inline thread_local std::size_t context_depth = 0;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

inline void insist(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "the stand-in CUDA driver insists: %s\n", rule);
  std::abort();
}

inline void insist_on_relaxed_capture() {
  insist(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
         "this call would break another thread's graph capture");
}

using Lock = std::unique_lock<std::mutex>;
enum class Needs { nothing, start, context };

inline CUcontext current() { return context_depth == 0 ? nullptr : context_stack[context_depth - 1]; }

// What every call goes through. `body` runs under the lock, and may return an error.
inline CUresult call(const char* name, Needs needs, const std::function<CUresult(Lock&)>& body) {
  Machine& all = machine();
  if (all.started_in != 0 && all.started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(all.mutex);
  ++all.counts[name];
  if (all.torn_down) return CUDA_ERROR_DEINITIALIZED;
  insist(needs == Needs::nothing || all.started_in != 0, "cuInit comes first");
  insist(needs != Needs::context || current() != nullptr, "this call needs a current context");
  if (Fault& fault = all.faults[name]; fault.times > 0 && fault.skip-- <= 0) {
    --fault.times;
    return fault.code;
  }
  const bool refused = needs == Needs::context && current()->broken != CUDA_SUCCESS;
  const CUresult result = refused ? current()->broken : body(lock);
  // Once a crash is reported, nothing that was queued behind it still runs.
  for (const CUctx_st& context : all.contexts) {
    if (result == CUDA_SUCCESS || result != context.broken) continue;
    all.progressed.wait(lock, [&] {
      return std::ranges::all_of(context.streams, [](CUstream stream) { return stream->commands.empty(); });
    });
  }
  return result;
}

inline std::pair<const CUdeviceptr, Range>* range_at(CUdeviceptr address) {
  const auto after = machine().ranges.upper_bound(address);
  if (after == machine().ranges.begin()) return nullptr;
  auto& range = *std::prev(after);
  return address - range.first < range.second.size ? &range : nullptr;
}

inline CUstream new_stream(CUcontext context) {
  CUstream stream = &machine().streams.emplace_back();
  stream->context = context;
  context->streams.insert(stream);
  std::thread([stream] {
    Lock lock(machine().mutex);
    while (true) {
      stream->arrived.wait(lock, [&] { return !stream->commands.empty() && !machine().paused; });
      const std::function<void()> command = std::move(stream->commands.front());
      lock.unlock();
      command();
      lock.lock();
      stream->commands.pop_front();
      ++stream->finished;
      machine().progressed.notify_all();
    }
  }).detach();
  return stream;
}

// Of the current context.
inline CUstream resolved(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    if (current()->legacy == nullptr) current()->legacy = new_stream(current());
    return current()->legacy;
  }
  insist(current()->streams.contains(stream), "a stream must be alive, and of the current context");
  return stream;
}

inline CUresult enqueue(CUstream stream, std::function<void()> command) {
  stream = resolved(stream);
  stream->commands.push_back(std::move(command));
  ++stream->queued;
  stream->arrived.notify_one();
  return CUDA_SUCCESS;
}

inline CUevent_st everything_in(CUcontext context) {
  CUevent_st event{context, CU_EVENT_BLOCKING_SYNC, {}};
  for (CUstream stream : context->streams) event.captured[stream] = stream->queued;
  return event;
}

inline CUresult wait_for(const CUevent_st& event, Lock& lock) {
  machine().progressed.wait(lock, [&] { return event.complete(); });
  return event.context->broken;
}

}  // namespace stand_in
