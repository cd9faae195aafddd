# A project of its own, as yours would be: cmake -S examples -B out -DCMAKE_PREFIX_PATH=$PWD/.venv
cmake_minimum_required(VERSION 3.25)
project(memferry_examples LANGUAGES C CXX)

if(NOT TARGET memferry::memferry)
  find_package(memferry REQUIRED)
endif()

foreach(name sum_file stencil filter_and_sum log_scale near_data placement)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE memferry::memferry)
endforeach()

add_executable(sum_file_c sum_file.c)
target_link_libraries(sum_file_c PRIVATE memferry::memferry)

find_package(ZLIB REQUIRED)
target_link_libraries(placement PRIVATE ZLIB::ZLIB)

add_executable(what_if what_if.cpp)
target_link_libraries(what_if PRIVATE memferry::vlink)
# The model charges for each basic block that the kernels run.
target_compile_options(what_if PRIVATE -O1 -fsanitize-coverage=trace-pc)
