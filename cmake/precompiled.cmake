# Most of an unoptimized build's time would go on parsing the standard library again for each test program.
set(standard_headers
    <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <filesystem> <fstream> <functional> <map>
    <memory> <mutex> <optional> <ranges> <set> <span> <stop_token> <string> <thread> <unordered_map> <vector>)
target_precompile_headers(test_base PRIVATE ${standard_headers} <random> <gtest/gtest.h>)
get_directory_property(folders DIRECTORY tests SUBDIRECTORIES)
foreach(folder tests ${folders})
  get_directory_property(programs DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  get_directory_property(optimized DIRECTORY tests DEFINITION optimized)
  list(FILTER programs INCLUDE REGEX ^test_)
  # The router's tests need no library, and test_base would bring it.
  list(REMOVE_ITEM programs test_base test_vlink_rtl ${optimized})
  foreach(program ${programs})
    target_precompile_headers(${program} REUSE_FROM test_base)
  endforeach()
endforeach()
