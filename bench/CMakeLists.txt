# A program for each .cpp. `memferry bench` runs them from the package's libexec folder.
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source ${programs})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE memferry)
  set_target_properties(bench_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/memferry/libexec INSTALL_RPATH $ORIGIN/..)
  install(TARGETS bench_${name} RUNTIME DESTINATION memferry/libexec COMPONENT python)
endforeach()
