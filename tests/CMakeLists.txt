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
