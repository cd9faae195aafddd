# Each test has one thread, so TSan has nothing to find.
if(MEMFERRY_SANITIZE STREQUAL thread)
  return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(test_card_rtl ${sources})
unite_by_folder(test_card_rtl ${sources})
# The kernel's words would reach the other files.
set_source_files_properties(driver_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(test_card_rtl PRIVATE card_driver memferry_card_sim GTest::gtest_main)
gtest_discover_tests(test_card_rtl DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

if(NOT MEMFERRY_SANITIZE)
  add_test(NAME card_isolation_proof COMMAND ${PROJECT_SOURCE_DIR}/hw/card/formal/prove.sh)
endif()
