# The multicore model: the library memferry::vlink. It needs no Verilator.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS thesis.conf)
file(READ thesis.conf thesis_conf)
file(CONFIGURE OUTPUT thesis_conf.hpp @ONLY CONTENT [[
#pragma once
namespace memferry::vlink::sim {
inline constexpr const char* kThesisConf = R"conf(@thesis_conf@)conf";
}
]])

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(memferry_vlink SHARED ${only_on_request} ${sources})
add_library(memferry::vlink ALIAS memferry_vlink)
unite_by_folder(memferry_vlink ${sources})
target_include_directories(memferry_vlink
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/hw/vlink/include>
  PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(memferry_vlink PUBLIC memferry PRIVATE memferry_vlink_twin)
target_compile_options(memferry_vlink PRIVATE
  $<$<CONFIG:Release>:-O2> -fno-semantic-interposition -ftls-model=initial-exec)
# A program's copy of an inline function may count its basic blocks, and the model must not run that one.
target_link_options(memferry_vlink PRIVATE LINKER:-Bsymbolic-functions)
export_public_names(memferry_vlink vlink.map ../include)
set_target_properties(memferry_vlink PROPERTIES
  EXPORT_NAME vlink SOVERSION 0 INSTALL_RPATH $ORIGIN
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

install(TARGETS memferry_vlink EXPORT memferry LIBRARY DESTINATION lib COMPONENT sdk)
install(DIRECTORY ../include/memferry DESTINATION include COMPONENT sdk)
install(FILES thesis.conf DESTINATION share/memferry COMPONENT sdk)
configure_file(memferry-vlink.pc.in memferry-vlink.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/memferry-vlink.pc DESTINATION lib/pkgconfig COMPONENT sdk)
if(MEMFERRY_PYTHON)
  install(TARGETS memferry_vlink LIBRARY DESTINATION memferry COMPONENT python NAMELINK_SKIP)
endif()
