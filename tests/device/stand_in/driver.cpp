// Devices, contexts, streams and events.
#include <cstring>

#include "controls.hpp"
#include "machine.hpp"

using namespace stand_in;

namespace {

template <class Value, class Given>
CUresult give(Value* out, const Given& value) {
  *out = value;
  return CUDA_SUCCESS;
}

void tear_down() {
  if (machine().started_in != getpid()) return;
  const Lock lock(machine().mutex);
  machine().torn_down = true;
  for (const auto& [start, range] : machine().ranges)
    insist(range.commands == 0, "no copy may outlast the driver");
}

CUevent alive(CUevent event) {
  insist(machine().events.contains(event), "an event must be alive");
  return event;
}

}  // namespace

void stand_in_fail(const char* call, int code, int skip, int times) {
  const Lock lock(machine().mutex);
  machine().faults[call] = {static_cast<CUresult>(code), skip, times};
}

std::int64_t stand_in_count(const char* name) {
  const Lock lock(machine().mutex);
  return machine().counts[name];
}

void stand_in_pause(bool paused) {
  const Lock lock(machine().mutex);
  machine().paused = paused;
  for (CUstream_st& stream : machine().streams) stream.arrived.notify_one();
}

CUresult cuInit(unsigned flags) {
  return call("cuInit", Needs::nothing, [&](Lock&) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (machine().started_in == 0) std::atexit(tear_down);
    return give(&machine().started_in, getpid());
  });
}

CUresult cuDriverGetVersion(int* version) {
  const char* setting = std::getenv("STAND_IN_CUDA_VERSION");
  return give(version, setting != nullptr ? std::stoi(setting) : 12090);
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  return give(name, code == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr);
}

CUresult cuGetErrorString(CUresult /*code*/, const char** text) { return give(text, "the stand-in failed"); }

CUresult cuDeviceGetCount(int* count) {
  return call("cuDeviceGetCount", Needs::start, [&](Lock&) { return give(count, kDevices); });
}

// A CUdevice need not be its ordinal, and here is not.
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call("cuDeviceGet", Needs::start, [&](Lock&) {
    return ordinal < 0 || ordinal >= kDevices ? CUDA_ERROR_INVALID_DEVICE : give(device, 100 + ordinal);
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "Stand-in %d", device - 100);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) { return give(bytes, kCapacity); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice /*device*/) {
  return give(value, name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                     : name == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID          ? 0xfff0
                                                                          : 0);
}

CUresult cuDeviceCanAccessPeer(int* able, CUdevice one, CUdevice other) {
  return call("cuDeviceCanAccessPeer", Needs::start, [&](Lock&) { return give(able, one != other); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call("cuDevicePrimaryCtxRetain", Needs::start,
              [&](Lock&) { return give(context, &machine().contexts.at(device - 100)); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  insist(context != nullptr && context_depth < context_stack.size(),
         "a context that is pushed must be popped");
  return give(&context_stack[context_depth++], context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  insist(context_depth != 0, "only a context that was pushed can be popped");
  return give(context, context_stack[--context_depth]);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current()); }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return call("cuCtxEnablePeerAccess", Needs::context, [&](Lock&) {
    insist(flags == 0 && peer != current(), "a peer is another context");
    return current()->peers.insert(peer).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  });
}

CUresult cuCtxSynchronize() {
  return call("cuCtxSynchronize", Needs::context,
              [&](Lock& lock) { return wait_for(everything_in(current()), lock); });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return call("cuCtxRecordEvent", Needs::context, [&](Lock&) {
    insist(alive(event)->context == context, "an event is recorded in its own context");
    return give(&event->captured, everything_in(context).captured);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call("cuStreamCreate", Needs::context, [&](Lock&) {
    insist(flags == CU_STREAM_NON_BLOCKING, "a stream must not take turns with the default one");
    return give(stream, new_stream(current()));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call("cuStreamDestroy", Needs::context, [&](Lock&) {
    current()->streams.erase(resolved(stream));
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return call("cuStreamGetCtx", Needs::context, [&](Lock&) {
    for (CUctx_st& one : machine().contexts) {
      if (one.streams.contains(stream)) return give(context, &one);
    }
    return give(context, resolved(stream)->context);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call("cuStreamSynchronize", Needs::context, [&](Lock& lock) {
    return wait_for({current(), 0, {{resolved(stream), resolved(stream)->queued}}}, lock);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return call("cuLaunchHostFunc", Needs::context,
              [&](Lock&) { return enqueue(stream, [=] { function(data); }); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call("cuEventCreate", Needs::context, [&](Lock&) {
    return give(event, *machine().events.insert(new CUevent_st{current(), flags, {}}).first);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call("cuEventRecord", Needs::context, [&](Lock&) {
    insist(alive(event)->context == resolved(stream)->context, "an event is recorded in its own context");
    event->captured = {{resolved(stream), resolved(stream)->queued}};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  insist_on_relaxed_capture();
  return call("cuEventQuery", Needs::context,
              [&](Lock&) { return alive(event)->complete() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuEventSynchronize(CUevent event) {
  insist_on_relaxed_capture();
  return call("cuEventSynchronize", Needs::context, [&](Lock& lock) {
    insist((alive(event)->flags & CU_EVENT_BLOCKING_SYNC) != 0, "a wait for this event would spin");
    return wait_for(CUevent_st(*event), lock);
  });
}
