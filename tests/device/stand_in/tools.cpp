// NVML and NVRTC. A program is the text of its source, and so is what it compiles to.
#include <nvml.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

struct nvmlDevice_st {
  unsigned index;
};

namespace {
std::array<nvmlDevice_st, 2> gpus{{{0}, {1}}};

const char* text_of(const void* program) { return static_cast<const char*>(program); }
}  // namespace

nvmlReturn_t nvmlInit() { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t /*code*/) { return "the stand-in failed"; }
nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t /*device*/, nvmlPciInfo_t* /*pci*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* /*uuid*/, nvmlDevice_t* /*device*/) {
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned* count) {
  *count = gpus.size();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t* device) {
  *device = &gpus.at(index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  std::snprintf(name, length, "Stand-in %u", device->index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "GPU-%uabc-0000", device->index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t /*device*/, nvmlMemory_t* memory) {
  memory->total = 256 << 20;
  return NVML_SUCCESS;
}

// NOLINTBEGIN(readability-identifier-naming): NVRTC's names.
extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* targets) { return *targets = 90, 0; }

int nvrtcCreateProgram(void** program, const char* source, const char* /*name*/, int /*headers*/,
                       const char* const* /*texts*/, const char* const* /*names*/) {
  return *program = strdup(source), 0;
}

int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  const bool for_this_gpu = count == 1 && std::strcmp(options[0], "--gpu-architecture=sm_90") == 0;
  return for_this_gpu && std::strstr(text_of(program), "#error") == nullptr ? 0 : 6;
}

int nvrtcDestroyProgram(void** program) { return std::free(*program), 0; }
int nvrtcGetCUBINSize(void* program, std::size_t* size) {
  return *size = std::strlen(text_of(program)) + 1, 0;
}
int nvrtcGetCUBIN(void* program, char* out) {
  return std::memcpy(out, program, std::strlen(text_of(program)) + 1), 0;
}
int nvrtcGetPTXSize(void* program, std::size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(void* program, char* out) { return nvrtcGetCUBIN(program, out); }
int nvrtcGetProgramLogSize(void* program, std::size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetProgramLog(void* program, char* out) { return nvrtcGetCUBIN(program, out); }
}
// NOLINTEND(readability-identifier-naming)
