add_library(memferry_vlink_twin STATIC EXCLUDE_FROM_ALL twin/router.cpp)
target_include_directories(memferry_vlink_twin PUBLIC twin ${PROJECT_SOURCE_DIR}/include)
target_compile_options(memferry_vlink_twin PRIVATE $<$<CONFIG:Release>:-O2> -fno-semantic-interposition)
set_target_properties(memferry_vlink_twin PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/sim/CMakeLists.txt)
  add_subdirectory(sim)
endif()
