# The scripts also list names that have no symbol, such as inline functions, which lld refuses unless told.
include(CheckLinkerFlag)
check_linker_flag(CXX LINKER:--undefined-version MEMFERRY_HAS_UNDEFINED_VERSION)

# Makes `target` export what the version script `map` lists, with the names that the headers under `folder` declare.
# Only the link differs in a build with tests, so it shares its objects with the one that is installed.
function(export_public_names target map folder)
  cmake_path(ABSOLUTE_PATH map)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${folder}/*.hpp)
  set(program ${PROJECT_SOURCE_DIR}/cmake/public-names.awk)
  set(scripts ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  add_custom_command(OUTPUT ${scripts} DEPENDS ${program} ${headers} ${map}
                     COMMAND awk -v release=${PROJECT_VERSION} -f ${program} ${headers} ${map} > ${scripts} VERBATIM)
  target_sources(${target} PRIVATE ${scripts})
  if(MEMFERRY_TESTS)
    list(PREPEND scripts ${PROJECT_SOURCE_DIR}/tests/internals.map)
  endif()
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${scripts}")
  list(TRANSFORM scripts PREPEND LINKER:--version-script=)
  target_link_options(${target} PRIVATE ${scripts}
                      $<$<BOOL:${MEMFERRY_HAS_UNDEFINED_VERSION}>:LINKER:--undefined-version>)
endfunction()
