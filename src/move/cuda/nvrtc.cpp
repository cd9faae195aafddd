// Compiles kernels with NVRTC, which is no part of the driver: it comes with the CUDA toolkit, PyTorch and
// CuPy.
#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

#include "move/cuda/api.hpp"

namespace memferry::device::cuda {
namespace {

// NVRTC opens its built-in functions by a bare name, and does not look in its own folder.
void* with_builtins(void* library) {
  const auto version = reinterpret_cast<int (*)(int*, int*)>(find_symbol(library, "nvrtcVersion"));
  std::array<char, PATH_MAX> folder{};
  int major = 0, minor = 0;
  if (version(&major, &minor) == 0 && dlinfo(library, RTLD_DI_ORIGIN, folder.data()) == 0) {
    const std::string name = "/libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    dlopen((folder.data() + name).c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  return library;
}

// A cubin loads only in a driver of at least its compiler's major version.
void* open_nvrtc() {
  int version = 0;
  check(cu().cuDriverGetVersion(&version), "ask for the driver's version");
  const char* home = std::getenv("CUDA_HOME");
  const std::array<std::string, 2> folders{
      "", std::string(home != nullptr ? home : "/usr/local/cuda") + "/lib64/"};
  for (const int loaded_only : {RTLD_NOLOAD, 0}) {
    for (int major = version / 1000; major >= 11; --major) {
      for (const std::string& folder : folders) {
        const std::string path = folder + "libnvrtc.so." + (major == 11 ? "11.2" : std::to_string(major));
        if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | loaded_only))
          return with_builtins(library);
      }
    }
  }
  throw Error(ErrorKind::unavailable, "kernels need libnvrtc.so." + std::to_string(version / 1000) +
                                          " or an older one; install the CUDA toolkit, or set CUDA_HOME");
}

// Declared here, since the package with nvrtc.h is a hundred megabytes. Each returns 0 for success.
struct Nvrtc {
  using Program = void*;

  template <class... Parameters>
  struct Call {
    Call(void* library, const char* name)
        : function(reinterpret_cast<int (*)(Parameters...)>(find_symbol(library, name))) {}
    int operator()(Parameters... arguments) const { return function(arguments...); }
    int (*function)(Parameters...);
  };

  struct Output {
    Call<Program, std::size_t*> size;
    Call<Program, char*> text;

    [[nodiscard]] std::string of(Program program) const {
      std::size_t length = 0;
      size(program, &length);
      std::string bytes(length, '\0');
      text(program, bytes.data());
      return bytes;
    }
  };

  void* library = open_nvrtc();
  Call<int*> count_targets{library, "nvrtcGetNumSupportedArchs"};
  Call<int*> list_targets{library, "nvrtcGetSupportedArchs"};
  Call<Program*, const char*, const char*, int, const char* const*, const char* const*> create{
      library, "nvrtcCreateProgram"};
  Call<Program, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Call<Program*> destroy{library, "nvrtcDestroyProgram"};
  Output log{{library, "nvrtcGetProgramLogSize"}, {library, "nvrtcGetProgramLog"}};
  Output cubin{{library, "nvrtcGetCUBINSize"}, {library, "nvrtcGetCUBIN"}};
  Output ptx{{library, "nvrtcGetPTXSize"}, {library, "nvrtcGetPTX"}};
};

// The newest capability that NVRTC knows, up to the GPU's own.
int target_for(const Nvrtc& nvrtc, int capability) {
  int count = 0;
  nvrtc.count_targets(&count);
  std::vector<int> targets(count);
  nvrtc.list_targets(targets.data());
  std::erase_if(targets, [&](int target) { return target > capability; });
  if (!targets.empty()) return std::ranges::max(targets);
  throw Error(ErrorKind::unavailable, "this NVRTC is too new for a GPU of sm_" + std::to_string(capability) +
                                          "; set CUDA_HOME to an older toolkit");
}

}  // namespace

std::string compile(const std::string& source, const std::string& name, int capability) {
  static const Nvrtc nvrtc;
  // For a GPU that is newer than the compiler, the driver finishes the job from PTX.
  const int target = target_for(nvrtc, capability);
  const std::string architecture =
      (target == capability ? "--gpu-architecture=sm_" : "--gpu-architecture=compute_") +
      std::to_string(target);
  const char* option = architecture.c_str();
  Nvrtc::Program program = nullptr;
  if (nvrtc.create(&program, source.c_str(), (name + ".cu").c_str(), 0, nullptr, nullptr) != 0) {
    throw Error(ErrorKind::io, "cannot build the kernel " + name + ": NVRTC refuses its source");
  }
  const bool compiled = nvrtc.compile(program, 1, &option) == 0;
  std::string output = (!compiled ? nvrtc.log : target == capability ? nvrtc.cubin : nvrtc.ptx).of(program);
  nvrtc.destroy(&program);
  if (!compiled) throw Error(ErrorKind::io, "cannot build the kernel " + name + ":\n" + output);
  return output;
}

}  // namespace memferry::device::cuda
