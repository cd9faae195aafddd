# A program for each .cpp. `memferry bench` runs them from the package's libexec folder.
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
if(NOT verilator_program)
  list(FILTER programs EXCLUDE REGEX /card.cpp$)
endif()
foreach(source ${programs})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE memferry)
  set_target_properties(bench_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/memferry/libexec INSTALL_RPATH $ORIGIN/..)
  install(TARGETS bench_${name} RUNTIME DESTINATION memferry/libexec COMPONENT python)
endforeach()

# On one node, it times a part of migration that has no public name.
target_include_directories(bench_migrate PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bench_migrate PRIVATE PkgConfig::dependencies)

# It times the reference 842 codec, which has none either.
target_include_directories(bench_codec PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bench_codec PRIVATE PkgConfig::dependencies)

if(verilator_program)
  target_link_libraries(bench_card PRIVATE memferry_card_sim verilated_card_mmu)
  # It counts the RTL's cycles, so its own speed does not matter.
  target_compile_options(bench_card PRIVATE -O0)
endif()

option(MEMFERRY_BENCH_PEERS "Link the benches with the peers' libraries that are found" ON)

# Gives those benches a peer and defines MEMFERRY_BENCH_<name>. Without its library they have one peer fewer.
function(add_peer name library)
  if(MEMFERRY_BENCH_PEERS AND TARGET ${library})
    foreach(bench ${ARGN})
      target_link_libraries(bench_${bench} PRIVATE ${library})
      target_compile_definitions(bench_${bench} PRIVATE MEMFERRY_BENCH_${name})
    endforeach()
  endif()
endfunction()

find_package(TBB QUIET)
target_include_directories(bench_flow PRIVATE .)
add_peer(TBB TBB::tbb flow cache tasks hashtable)
find_package(OpenMP REQUIRED)
add_peer(OPENMP OpenMP::OpenMP_CXX tasks)

# Allocators export new, so libstdc++ must come before them.
target_link_libraries(bench_alloc PRIVATE memferry::malloc stdc++ ${mimalloc_library} numa)
pkg_check_modules(jemalloc QUIET IMPORTED_TARGET jemalloc)
pkg_check_modules(memkind QUIET IMPORTED_TARGET memkind)
add_peer(JEMALLOC PkgConfig::jemalloc alloc)
add_peer(MEMKIND PkgConfig::memkind alloc)

find_package(ZLIB REQUIRED)
target_link_libraries(bench_placement PRIVATE OpenMP::OpenMP_CXX ZLIB::ZLIB)

# These peers are headers alone.
function(add_header_peer name header)
  find_path(${name}_folder ${header})
  if(${name}_folder)
    add_library(${name}_headers INTERFACE)
    target_include_directories(${name}_headers SYSTEM INTERFACE ${${name}_folder})
    add_peer(${name} ${name}_headers ${ARGN})
  endif()
endfunction()
add_header_peer(LOCKFREE boost/lockfree/queue.hpp channel)
add_header_peer(READERWRITERQUEUE readerwriterqueue/readerwriterqueue.h channel)
add_header_peer(CONCURRENTQUEUE concurrentqueue/concurrentqueue.h channel)
add_header_peer(ATOMIC_QUEUE atomic_queue/atomic_queue.h channel)
pkg_check_modules(zmq QUIET IMPORTED_TARGET libzmq)
add_peer(ZMQ PkgConfig::zmq channel)
add_peer(TBB TBB::tbb channel)
# GCC 12 warns of the null token that ConcurrentQueue would have without memory.
target_compile_options(bench_channel PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>)

# The model charges for the basic blocks of the workloads' kernels, and for no others.
target_sources(bench_vlink PRIVATE vlink/counted_workloads.cpp)
set_source_files_properties(vlink/counted_workloads.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fsanitize-coverage=trace-pc" SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(bench_vlink PRIVATE vlink/hardware.cpp)
set_source_files_properties(vlink.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(bench_vlink PRIVATE .)
target_link_libraries(bench_vlink PRIVATE memferry::vlink)

target_link_libraries(bench_card_cpu PRIVATE PkgConfig::dependencies)
