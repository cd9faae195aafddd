// Memory, copies and kernels.
#include <sys/mman.h>

#include <cstring>

#include "machine.hpp"

using namespace stand_in;

struct CUmod_st {};

struct CUfunc_st {};

namespace {

CUfunc_st add_kernel, crash_kernel;
CUmod_st only_module;

CUdeviceptr number_of(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

// One end of a command.
struct End {
  std::byte* bytes;
  Range* range;  // Null for pageable memory.
};

End on_device(CUdeviceptr address, std::size_t size, CUcontext context) {
  auto* found = range_at(address);
  insist(found != nullptr && found->second.on_device, "a device pointer must lie in a live allocation");
  insist(address - found->first + size <= found->second.size, "a command stays within one allocation");
  insist(found->second.context == context, "memory is used in its own context");
  return {found->second.bytes + (address - found->first), &found->second};
}

End on_host(const void* address, std::size_t size) {
  auto* found = range_at(number_of(address));
  if (found == nullptr) {
    ++machine().counts["pageable copies"];
  } else {
    insist(!found->second.on_device, "a host pointer must not be the device's");
    insist(number_of(address) - found->first + size <= found->second.size,
           "a copy is all pinned or all pageable");
  }
  return {static_cast<std::byte*>(const_cast<void*>(address)), found != nullptr ? &found->second : nullptr};
}

CUresult enqueue_on(CUstream stream, End one, End other, std::function<void()> work) {
  const auto count = [=](int change) {
    for (Range* range : {one.range, other.range}) {
      if (range != nullptr) range->commands += change;
    }
  };
  count(1);
  return enqueue(stream, [count, work = std::move(work)] {
    work();
    const Lock lock(machine().mutex);
    count(-1);
  });
}

CUresult enqueue_copy(CUstream stream, End dst, End src, std::size_t size) {
  insist(dst.bytes + size <= src.bytes || src.bytes + size <= dst.bytes,
         "the ends of a copy must not overlap");
  return enqueue_on(stream, dst, src, [=] { std::memcpy(dst.bytes, src.bytes, size); });
}

CUresult forget(CUdeviceptr start, bool device) {
  const auto found = machine().ranges.find(start);
  insist(found != machine().ranges.end() && found->second.on_device == device,
         "memory is freed once, by its start");
  const Range range = found->second;
  insist(range.commands == 0, "memory must outlive the commands on it");
  machine().counts[device ? "device bytes" : "pinned bytes"] -= static_cast<std::int64_t>(range.size);
  machine().ranges.erase(found);
  if (!device) return CUDA_SUCCESS;
  range.context->used -= range.size;
  munmap(range.bytes, 2 * range.size);
  return CUDA_SUCCESS;
}

}  // namespace

// The bytes lie in the first half of a mapping, and the pointer is to its second half, which cannot be
// touched.
CUresult cuMemAlloc(CUdeviceptr* pointer, std::size_t size) {
  insist_on_relaxed_capture();
  return call("cuMemAlloc", Needs::context, [&](Lock&) {
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    size = (size + 4095) / 4096 * 4096;
    if (size > kCapacity - current()->used) return CUDA_ERROR_OUT_OF_MEMORY;
    auto* bytes =
        static_cast<std::byte*>(mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    insist(mprotect(bytes, size, PROT_READ | PROT_WRITE) == 0, "the host has room for the device's memory");
    madvise(bytes, size, MADV_HUGEPAGE);
    *pointer = number_of(bytes + size);
    machine().ranges[*pointer] = {size, bytes, current(), true};
    current()->used += size;
    machine().counts["device bytes"] += static_cast<std::int64_t>(size);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  insist_on_relaxed_capture();
  return call("cuMemFree", Needs::context, [&](Lock&) { return forget(pointer, true); });
}

CUresult cuMemHostRegister(void* start, std::size_t size, unsigned /*flags*/) {
  return call("cuMemHostRegister", Needs::context, [&](Lock&) {
    const auto next = machine().ranges.lower_bound(number_of(start));
    if (range_at(number_of(start)) != nullptr ||
        (next != machine().ranges.end() && next->first < number_of(start) + size)) {
      return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    machine().ranges[number_of(start)] = {size, static_cast<std::byte*>(start), current(), false};
    machine().counts["pinned bytes"] += static_cast<std::int64_t>(size);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* start) {
  return call("cuMemHostUnregister", Needs::context, [&](Lock&) { return forget(number_of(start), false); });
}

// NOLINTNEXTLINE(readability-non-const-parameter): as cuda.h declares it.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** answers,
                                CUdeviceptr pointer) {
  return call("cuPointerGetAttributes", Needs::start, [&](Lock&) {
    const auto* found = range_at(pointer);
    for (unsigned i = 0; i < count; ++i) {
      const auto answer = [&]<class Value>(Value value) { *static_cast<Value*>(answers[i]) = value; };
      if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        answer(found == nullptr ? 0U : found->second.on_device ? +CU_MEMORYTYPE_DEVICE : +CU_MEMORYTYPE_HOST);
      } else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        answer(found == nullptr ? CU_DEVICE_INVALID : found->second.context->ordinal);
      } else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
        answer(found == nullptr ? 0 : found->first);
      } else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
        answer(found == nullptr ? 0 : found->second.size);
      } else {
        return CUDA_ERROR_INVALID_VALUE;
      }
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, std::size_t size, CUstream stream) {
  return call("cuMemcpyHtoDAsync", Needs::context, [&](Lock&) {
    return enqueue_copy(stream, on_device(dst, size, current()), on_host(src, size), size);
  });
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, std::size_t size, CUstream stream) {
  return call("cuMemcpyDtoHAsync", Needs::context, [&](Lock&) {
    return enqueue_copy(stream, on_host(dst, size), on_device(src, size, current()), size);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, std::size_t size, CUstream stream) {
  return call("cuMemcpyDtoDAsync", Needs::context, [&](Lock&) {
    return enqueue_copy(stream, on_device(dst, size, current()), on_device(src, size, current()), size);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src, CUcontext src_context,
                           std::size_t size, CUstream stream) {
  return call("cuMemcpyPeerAsync", Needs::context, [&](Lock&) {
    return enqueue_copy(stream, on_device(dst, size, dst_context), on_device(src, size, src_context), size);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, std::size_t size, CUstream stream) {
  return call("cuMemsetD8Async", Needs::context, [&](Lock&) {
    const End end = on_device(dst, size, current());
    return enqueue_on(stream, end, {}, [=] { std::memset(end.bytes, value, size); });
  });
}

// These two wait for no stream, as the real ones wait for none that is non-blocking.
CUresult cuMemcpyHtoD(CUdeviceptr dst, const void* src, std::size_t size) {
  return call("cuMemcpyHtoD", Needs::context, [&](Lock&) {
    std::memcpy(on_device(dst, size, current()).bytes, src, size);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoH(void* dst, CUdeviceptr src, std::size_t size) {
  return call("cuMemcpyDtoH", Needs::context, [&](Lock&) {
    std::memcpy(dst, on_device(src, size, current()).bytes, size);
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call("cuModuleLoadData", Needs::context, [&](Lock&) {
    insist(*static_cast<const char*>(image) != 0, "a module has an image");
    *module = &only_module;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule /*module*/) {
  return call("cuModuleUnload", Needs::context, [&](Lock&) { return CUDA_SUCCESS; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  return call("cuModuleGetFunction", Needs::context, [&](Lock&) {
    *function = name == std::string("add")     ? &add_kernel
                : name == std::string("crash") ? &crash_kernel
                                               : nullptr;
    return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned /*y*/, unsigned /*z*/,
                        unsigned group_size, unsigned /*group_y*/, unsigned /*group_z*/, unsigned /*shared*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  return call("cuLaunchKernel", Needs::context, [&](Lock&) {
    if (groups == 0 || group_size == 0 || group_size > 1024) return CUDA_ERROR_INVALID_VALUE;
    if (function == &crash_kernel) {
      return enqueue(stream, [context = current()] {
        const Lock lock(machine().mutex);
        context->broken = CUDA_ERROR_ILLEGAL_ADDRESS;
      });
    }
    const auto wide = [&](int index) { return *static_cast<std::uint64_t*>(parameters[index]); };
    const std::uint64_t count = std::min(wide(2), std::uint64_t{groups} * group_size);
    const End end = on_device(wide(0) + wide(1), count, current());
    return enqueue_on(stream, end, {}, [end, count, amount = *static_cast<std::uint8_t*>(parameters[3])] {
      for (std::uint64_t i = 0; i < count; ++i) reinterpret_cast<std::uint8_t*>(end.bytes)[i] += amount;
    });
  });
}
