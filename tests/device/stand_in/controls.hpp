// A stand-in for libcuda.so.1, with two GPUs of 256 MiB. A test loads it by its path before memferry looks
// for the driver, and libnvidia-ml.so.1 and libnvrtc.so.12 beside it likewise; or it puts their folder in
// LD_LIBRARY_PATH.
//
// Each stream is a thread, and a device pointer faults if the CPU follows it. Where the real driver's
// behaviour would be undefined, or slow for want of a flag, it aborts. It runs no device code, and has two
// kernels of its own: add(bytes, offset, count, amount), and crash(), which breaks the context for good.
#pragma once

#include <cstdint>

extern "C" {

/// Makes a call return `code`, `times` times, after letting `skip` of them pass. Name it as the source does,
/// without _v2.
void stand_in_fail(const char* call, int code, int skip, int times);

/// How often a call was made, or one of "device bytes", "pinned bytes" and "pageable copies".
std::int64_t stand_in_count(const char* name);

/// While paused, no stream starts a command.
void stand_in_pause(bool paused);
}
