# Most of a sanitized build's time would go on parsing the standard library again for each folder.
set(standard_headers
    <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <filesystem> <fstream> <functional> <map>
    <memory> <mutex> <optional> <ranges> <set> <span> <stop_token> <string> <thread> <unordered_map> <vector>)
target_precompile_headers(memferry PRIVATE ${standard_headers})

target_precompile_headers(test_base PRIVATE ${standard_headers} <random> <gtest/gtest.h>)
get_directory_property(programs DIRECTORY tests BUILDSYSTEM_TARGETS)
list(FILTER programs INCLUDE REGEX ^test_)
list(REMOVE_ITEM programs test_base test_guest)
foreach(program ${programs} test_device)
  target_precompile_headers(${program} REUSE_FROM test_base)
endforeach()
