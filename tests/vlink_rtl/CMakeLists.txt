# Each test has one thread, so TSan has nothing to find.
if(MEMFERRY_SANITIZE STREQUAL thread)
  return()
endif()
# Loops over a buffer's entries stay loops, so there is less to compile.
add_verilated_model(vlink ../../hw/vlink/vlink.f --unroll-count 16 ${CMAKE_CURRENT_SOURCE_DIR}/probes.vlt)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(test_vlink_rtl ${sources})
unite_by_folder(test_vlink_rtl ${sources})
target_link_libraries(test_vlink_rtl PRIVATE verilated_vlink memferry_vlink_twin GTest::gtest_main)
# Most of their time is in the simulator.
target_compile_options(test_vlink_rtl PRIVATE -O0)
gtest_discover_tests(test_vlink_rtl DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
