// Lets the 842 kernels be OpenCL C, CUDA and, for the sanitizers, plain C++.
//
// A group of LANES lanes works on one chunk, in steps. Lanes share a struct in local memory and keep nothing
// of their own from one step to the next. What a lane writes in a step, no other reads or writes in that
// step, unless atomically.

#define LANES 32u

#if defined(__OPENCL_VERSION__)

typedef ulong u64;
#define KERNEL __kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void
#define HELPER static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define GROUP ((u32)get_group_id(0))
#define STEP_UNTIL(fence, call)            \
  {                                        \
    const u32 lane = (u32)get_local_id(0); \
    call;                                  \
    barrier(fence);                        \
  }
#define STEP(call) STEP_UNTIL(CLK_LOCAL_MEM_FENCE, call)
#define GLOBAL_STEP(call) STEP_UNTIL(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE, call)
#define ATOMIC_ADD atomic_add
#define ATOMIC_MAX atomic_max
#define ATOMIC_OR atomic_or
#define LEADING_ZEROS(word) ((u32)clz((u64)(word)))

#elif defined(__CUDACC__)

typedef unsigned long long u64;
#define KERNEL extern "C" __global__ __launch_bounds__(LANES) void
#define HELPER static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define GROUP blockIdx.x
#define STEP(call)                \
  {                               \
    const u32 lane = threadIdx.x; \
    call;                         \
    __syncthreads();              \
  }
#define GLOBAL_STEP STEP
#define ATOMIC_ADD atomicAdd
#define ATOMIC_MAX atomicMax
#define ATOMIC_OR atomicOr
#define LEADING_ZEROS(word) ((u32)__clzll((long long)(word)))

#endif  // Any other compiler is given these names before it reads this file.

typedef unsigned char u8;
typedef unsigned int u32;

// Devices are little-endian, and streams start with their top bit.
HELPER u32 swapped(u32 word) {
  return word << 24 | (word & 0xFF00u) << 8 | (word >> 8 & 0xFF00u) | word >> 24;
}
