set(sources copy_test.cpp devices.cpp opencl_test.cpp tiles_test.cpp)
add_executable(test_device ${sources})
set_target_properties(test_device PROPERTIES UNITY_BUILD_BATCH_SIZE 0 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(test_device SYSTEM PRIVATE ${opencl_headers} ${cuda_headers})
target_link_libraries(test_device PRIVATE test_conformance ${CMAKE_DL_LIBS})

# A driver is slow to start, so all the tests of one run in one process.
function(add_device_test name filter)
  add_test(NAME ${name} COMMAND test_device --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARGN}" TIMEOUT 300
                       SKIP_REGULAR_EXPRESSION "no device to test")
endfunction()

add_device_test(device.opencl Device*:Opencl* TEST_DEVICE=cl)
add_device_test(device.gpu Device*:CudaDevice* TEST_DEVICE=gpu)
if(cuda_headers)
  target_sources(test_device PRIVATE cuda_test.cpp)
  target_compile_definitions(test_device PRIVATE WITH_CUDA)
  add_subdirectory(stand_in)
  add_dependencies(test_device stand_in_cuda)
  add_device_test(device.cuda_stand_in Device*:Cuda* TEST_DEVICE=gpu TEST_STAND_IN=1
                  LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/stand_in)
endif()
