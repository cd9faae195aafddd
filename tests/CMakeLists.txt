find_package(GTest REQUIRED)
include(GoogleTest)

# One program a layer, from every .cpp in its folder.
foreach(layer base topology memory move cache tasks flow)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_executable(test_${layer} ${sources})
  unite_by_folder(test_${layer} ${sources})
  target_include_directories(test_${layer} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(test_${layer} PRIVATE TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(test_${layer} PRIVATE memferry PkgConfig::dependencies GTest::gtest_main)
  # The tests' own code need not be fast, and compiles in half the time.
  target_compile_options(test_${layer} PRIVATE -O1)
  gtest_discover_tests(test_${layer} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endforeach()

# These need several nodes and an NVDIMM, so all of them run in one boot of an emulated x86-64 machine.
file(GLOB sources CONFIGURE_DEPENDS guest/*.cpp)
add_executable(test_guest ${only_on_request} ${sources})
unite_by_folder(test_guest ${sources})
target_include_directories(test_guest PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_guest PRIVATE memferry PkgConfig::dependencies GTest::gtest_main)
target_compile_options(test_guest PRIVATE -O1)
if(NOT MEMFERRY_SANITIZE AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_test(NAME guest COMMAND ${PROJECT_SOURCE_DIR}/scripts/guest.sh $<TARGET_FILE:test_guest>)
  # The first run also downloads a kernel.
  set_tests_properties(guest PROPERTIES TIMEOUT 600 PROCESSORS 2)
endif()
