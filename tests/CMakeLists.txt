find_package(GTest REQUIRED)
include(GoogleTest)

# The tests' own code need not be fast, and compiles in a third of the time.
add_compile_options(-O0)
# The same for all, or they could not share a precompiled header.
add_compile_definitions(TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
link_libraries(PkgConfig::dependencies)

# The engines' conformance suite, which two programs run.
set(conformance_sources ${CMAKE_CURRENT_SOURCE_DIR}/move/conformance.cpp ${CMAKE_CURRENT_SOURCE_DIR}/move/stand_ins.cpp)
add_library(test_conformance OBJECT ${conformance_sources})
target_include_directories(test_conformance PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_conformance PUBLIC memferry GTest::gtest_main)

# One program from every .cpp in a folder. Further arguments are add_executable's.
function(add_test_program folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(REMOVE_ITEM sources ${conformance_sources})
  add_executable(test_${folder} ${ARGN} ${sources})
  unite_by_folder(test_${folder} ${sources})
  target_include_directories(test_${folder} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(test_${folder} PRIVATE memferry GTest::gtest_main)
endfunction()

set(layers base topology memory codec move cache tasks flow c)
if(NOT MEMFERRY_SANITIZE)
  # A sanitizer takes over malloc itself.
  list(APPEND layers malloc)
endif()
if(NOT MEMFERRY_SANITIZE STREQUAL thread)
  # The multicore model has one thread.
  list(APPEND layers vlink)
endif()
foreach(layer ${layers})
  add_test_program(${layer})
  gtest_discover_tests(test_${layer} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endforeach()
target_link_libraries(test_move PRIVATE test_conformance)
add_subdirectory(device)
target_sources(test_tasks PRIVATE topology/topologies.cpp)
if(TARGET test_vlink)
  target_link_libraries(test_vlink PRIVATE memferry::vlink)
  target_compile_options(test_vlink PRIVATE -O0)
endif()
if(TARGET test_malloc)
  target_link_libraries(test_malloc PRIVATE memferry::malloc)
  target_compile_options(test_malloc PRIVATE -fno-builtin)
endif()

# The graph's own sources again, on a model checker's atomics. Sanitizers cannot follow its coroutines.
if(NOT MEMFERRY_SANITIZE)
  set(sources branch firing lane port replica rest run unwanted)
  list(TRANSFORM sources REPLACE .+ ${PROJECT_SOURCE_DIR}/src/flow/graph/\\0.cpp)
  add_executable(test_graph_model flow/model/graph_model_test.cpp ${sources})
  set_target_properties(test_graph_model PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(test_graph_model PRIVATE flow/model . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(test_graph_model PRIVATE memferry GTest::gtest_main)
  gtest_discover_tests(test_graph_model DISCOVERY_MODE PRE_TEST)
endif()

# Races in the headers' templates show only at speed, and the model checker's time is its own.
if(NOT MEMFERRY_SANITIZE)
  set(optimized test_flow test_graph_model)
  foreach(program ${optimized})
    target_compile_options(${program} PRIVATE -O1)
  endforeach()
endif()

# These need several nodes and an NVDIMM, so all of them run in one boot of an emulated x86-64 machine.
add_test_program(guest ${only_on_request})
target_link_libraries(test_guest PRIVATE memferry::malloc)
if(NOT MEMFERRY_SANITIZE AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_test(NAME guest COMMAND ${PROJECT_SOURCE_DIR}/scripts/guest.sh $<TARGET_FILE:test_guest>)
  # The first run also downloads a kernel.
  set_tests_properties(guest PROPERTIES TIMEOUT 600 PROCESSORS 2 ENVIRONMENT GUEST_SECONDS=300)
endif()

# The offload card's tests run over its simulator: within the process, and as a PCI device of the guest.
if(TARGET qemu_card)
  foreach(program test_move test_guest)
    target_include_directories(${program} PRIVATE ../hw/card/include ../hw/card/driver)
  endforeach()
  add_dependencies(test_move memferry_card_in_process)
  add_dependencies(test_guest qemu_card)
  if(TEST guest)
    set_property(TEST guest APPEND PROPERTY ENVIRONMENT GUEST_CARD=${PROJECT_BINARY_DIR}/qemu_card)
  endif()
else()
  set_source_files_properties(move/card_test.cpp guest/card_test.cpp guest/card_driver_test.cpp
                              PROPERTIES HEADER_FILE_ONLY ON)
endif()

# The kernels' macros would reach the other files of a unity build.
set_source_files_properties(move/simulated_kernels.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O2)

if(verilator_program)
  add_subdirectory(card_rtl)
  add_subdirectory(vlink_rtl)
endif()
