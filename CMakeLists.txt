cmake_minimum_required(VERSION 3.25)
project(memferry VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Brings data to fast memory just before code needs it")

option(MEMFERRY_TESTS "Build the C++ tests and examples" OFF)
option(MEMFERRY_PYTHON "Build the Python extension and the benchmark programs" OFF)
option(MEMFERRY_ONE_UNIT "In a unity build, compile the library as one file: half the work, on one core" OFF)
set(MEMFERRY_SANITIZE "" CACHE STRING "The value of -fsanitize=, if any")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 sees overlaps in plain std::string concatenation (GCC bug 105329).
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
if(MEMFERRY_SANITIZE)
  add_compile_options(-fsanitize=${MEMFERRY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MEMFERRY_SANITIZE})
  set(only_on_request EXCLUDE_FROM_ALL)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
pkg_check_modules(dependencies REQUIRED IMPORTED_TARGET hwloc>=2.9 numa liburing>=2.3 libhwy>=1.0 libpmem2
                  liblz4 libxxhash>=0.8 libzstd)

# With CMAKE_UNITY_BUILD, a folder's files compile as one, since most of a file's time goes on its headers.
function(unite_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(memory/malloc|cluster)/")
include(cmake/cuda.cmake)
if(cuda_headers)
  list(FILTER sources EXCLUDE REGEX /src/move/cuda/absent)
else()
  list(FILTER sources EXCLUDE REGEX /src/move/cuda/)
  list(APPEND sources ${PROJECT_SOURCE_DIR}/src/move/cuda/absent.cpp)
endif()
add_library(memferry SHARED ${sources})
if(MEMFERRY_ONE_UNIT)
  set_target_properties(memferry PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  # clang-tidy would take each call of a driver for the first, which loads it and may throw.
  set_source_files_properties(src/move/device/driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  unite_by_folder(memferry ${sources})
endif()
# Highway includes these files again for each instruction set.
set_source_files_properties(src/move/cpu/non_temporal.cpp src/codec/842/tuned.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(MEMFERRY_SANITIZE)
  # Unoptimized, the two 842 codecs would take a third of the tests' time.
  set_source_files_properties(src/codec/842/tuned.cpp src/codec/842/reference.cpp PROPERTIES
                              COMPILE_OPTIONS -O1)
endif()
add_library(memferry::memferry ALIAS memferry)
target_compile_features(memferry PUBLIC cxx_std_20)
target_compile_options(memferry PRIVATE -fno-semantic-interposition -ftls-model=initial-exec)
target_include_directories(memferry
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src hw/card/include hw/card/driver)
target_link_libraries(memferry PRIVATE PkgConfig::dependencies nlohmann_json::nlohmann_json Threads::Threads)
find_path(opencl_headers CL/cl.h REQUIRED)
target_include_directories(memferry SYSTEM PRIVATE ${opencl_headers} ${cuda_headers})
target_link_libraries(memferry PRIVATE ${CMAKE_DL_LIBS})
# mimalloc exports malloc and new too. A program finds libc first, and this puts libstdc++ first.
find_library(mimalloc_library mimalloc REQUIRED)
target_link_libraries(memferry PRIVATE stdc++ ${mimalloc_library})
target_link_libraries(memferry PRIVATE Boost::context)
target_link_options(memferry PRIVATE LINKER:--exclude-libs,libboost_context.a)
include(cmake/exports.cmake)
export_public_names(memferry src/memferry.map include)
target_compile_definitions(memferry PRIVATE MEMFERRY_VERSION="${PROJECT_VERSION}")
# Engine threads outlive dlclose, so their code must too.
target_link_options(memferry PRIVATE LINKER:-z,nodelete)
# The C ABI never breaks, so the soname never changes.
set_target_properties(memferry PROPERTIES SOVERSION 0)

add_library(memferry_malloc SHARED src/memory/malloc/malloc.cpp)
add_library(memferry::malloc ALIAS memferry_malloc)
target_link_libraries(memferry_malloc PUBLIC memferry)
# Any other TLS model may itself call malloc.
target_compile_options(memferry_malloc PRIVATE -ftls-model=initial-exec -fno-builtin -fvisibility-inlines-hidden)
# A C++ program may never name malloc.
target_link_options(memferry_malloc INTERFACE LINKER:--no-as-needed)
set_target_properties(memferry_malloc PROPERTIES
  EXPORT_NAME malloc SOVERSION 0 INSTALL_RPATH $ORIGIN)

include(cmake/kernels.cmake)
include(cmake/install.cmake)
include(hw/common/verilate.cmake)
if(verilator_program)
  add_subdirectory(hw/card)
endif()
add_subdirectory(hw/vlink)
if(MEMFERRY_PYTHON)
  add_subdirectory(bindings)
  add_subdirectory(bench ${only_on_request})
endif()
if(MEMFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples ${only_on_request})
  include(cmake/precompiled.cmake)
endif()
