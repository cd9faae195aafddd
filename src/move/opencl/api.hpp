// The OpenCL 1.2 calls that memferry makes, through the system's loader.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "move/device/driver.hpp"

namespace memferry::device::opencl {

struct Calls {
  void* library = load_library("libOpenCL.so.1", "install an OpenCL driver, such as pocl-opencl-icd");
  MEMFERRY_DRIVER_CALL(clBuildProgram);
  MEMFERRY_DRIVER_CALL(clCreateBuffer);
  MEMFERRY_DRIVER_CALL(clCreateCommandQueue);
  MEMFERRY_DRIVER_CALL(clCreateContext);
  MEMFERRY_DRIVER_CALL(clCreateKernel);
  MEMFERRY_DRIVER_CALL(clCreateProgramWithSource);
  MEMFERRY_DRIVER_CALL(clCreateUserEvent);
  MEMFERRY_DRIVER_CALL(clEnqueueBarrierWithWaitList);
  MEMFERRY_DRIVER_CALL(clEnqueueCopyBuffer);
  MEMFERRY_DRIVER_CALL(clEnqueueFillBuffer);
  MEMFERRY_DRIVER_CALL(clEnqueueMapBuffer);
  MEMFERRY_DRIVER_CALL(clEnqueueMarkerWithWaitList);
  MEMFERRY_DRIVER_CALL(clEnqueueMigrateMemObjects);
  MEMFERRY_DRIVER_CALL(clEnqueueNDRangeKernel);
  MEMFERRY_DRIVER_CALL(clEnqueueReadBuffer);
  MEMFERRY_DRIVER_CALL(clEnqueueUnmapMemObject);
  MEMFERRY_DRIVER_CALL(clEnqueueWriteBuffer);
  MEMFERRY_DRIVER_CALL(clFinish);
  MEMFERRY_DRIVER_CALL(clFlush);
  MEMFERRY_DRIVER_CALL(clGetCommandQueueInfo);
  MEMFERRY_DRIVER_CALL(clGetContextInfo);
  MEMFERRY_DRIVER_CALL(clGetDeviceIDs);
  MEMFERRY_DRIVER_CALL(clGetDeviceInfo);
  MEMFERRY_DRIVER_CALL(clGetEventInfo);
  MEMFERRY_DRIVER_CALL(clGetMemObjectInfo);
  MEMFERRY_DRIVER_CALL(clGetPlatformIDs);
  MEMFERRY_DRIVER_CALL(clGetProgramBuildInfo);
  MEMFERRY_DRIVER_CALL(clReleaseCommandQueue);
  MEMFERRY_DRIVER_CALL(clReleaseContext);
  MEMFERRY_DRIVER_CALL(clReleaseEvent);
  MEMFERRY_DRIVER_CALL(clReleaseKernel);
  MEMFERRY_DRIVER_CALL(clReleaseMemObject);
  MEMFERRY_DRIVER_CALL(clReleaseProgram);
  MEMFERRY_DRIVER_CALL(clRetainCommandQueue);
  MEMFERRY_DRIVER_CALL(clRetainContext);
  MEMFERRY_DRIVER_CALL(clRetainMemObject);
  MEMFERRY_DRIVER_CALL(clSetEventCallback);
  MEMFERRY_DRIVER_CALL(clSetKernelArg);
  MEMFERRY_DRIVER_CALL(clSetUserEventStatus);
  MEMFERRY_DRIVER_CALL(clWaitForEvents);
};

/// Loads them on first use. Throws ErrorKind::unavailable.
[[nodiscard]] const Calls& cl();

/// "cannot `action`: <the name of `code`>".
[[nodiscard]] Error failure(cl_int code, std::string_view action);

inline void check(cl_int code, std::string_view action) {
  if (code != CL_SUCCESS) throw failure(code, action);
}

/// One fixed-size answer of a clGet...Info call.
template <class Value, class Call, class Object>
[[nodiscard]] Value ask(Call call, Object object, cl_uint name) {
  Value value{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some answers are handles.
  check(call(object, name, sizeof(Value), static_cast<void*>(&value), nullptr), "ask OpenCL about an object");
  return value;
}

/// A reference to a cl_mem, a cl_event or the like.
template <class Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Takes over one reference to `handle`.
template <class Handle>
[[nodiscard]] Shared<Handle> owned(Handle handle, cl_int (*release)(Handle)) {
  return {handle, [release](Handle last) {
            if (last != nullptr && can_release(Api::opencl)) release(last);
          }};
}

[[nodiscard]] std::unique_ptr<Context> open_context(unsigned number, cl_device_id device, cl_context foreign);
[[nodiscard]] std::unique_ptr<Queue> queue_over(Shared<cl_command_queue> queue);
[[nodiscard]] std::unique_ptr<Marker> mark_queue(cl_command_queue queue);
[[nodiscard]] std::unique_ptr<Kernel> build_kernel(cl_context context, cl_device_id device,
                                                   const std::string& source, const std::string& name);

}  // namespace memferry::device::opencl
