# The component "sdk" is what a C++ program needs: headers, library, pkg-config and CMake files.
include(CMakePackageConfigHelpers)

install(TARGETS memferry memferry_malloc EXPORT memferry LIBRARY DESTINATION lib COMPONENT sdk)
install(DIRECTORY include/memferry DESTINATION include COMPONENT sdk)
install(EXPORT memferry NAMESPACE memferry:: FILE memferry-config.cmake
        DESTINATION lib/cmake/memferry COMPONENT sdk)
write_basic_package_version_file(memferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/memferry-config-version.cmake DESTINATION lib/cmake/memferry COMPONENT sdk)
foreach(name memferry memferry-malloc)
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION lib/pkgconfig COMPONENT sdk)
endforeach()
