# Builds Verilator models. Each is one translation unit, and they share one build of Verilator's runtime.
# Without Verilator, verilator_program is false and nothing is defined.
option(MEMFERRY_WAVEFORMS "Let the simulators write VCD files, which makes them slower to build" OFF)
function(is_verilator_5 result program)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE version)
  if(NOT version MATCHES "^Verilator 5")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_program(verilator_program verilator VALIDATOR is_verilator_5)
if(NOT verilator_program)
  message(STATUS "This build lacks the hardware simulators: they need Verilator 5")
  return()
endif()
execute_process(COMMAND ${verilator_program} --getenv VERILATOR_ROOT
                OUTPUT_VARIABLE verilator_root OUTPUT_STRIP_TRAILING_WHITESPACE)

# Verilator's code is not ours to lint or sanitize.
function(add_verilator_library target source optimization)
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${source})
  target_compile_options(${target} PRIVATE -w -fno-sanitize=all -g0 ${optimization})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
endfunction()

add_verilator_library(verilated ${CMAKE_CURRENT_LIST_DIR}/verilated_runtime.cpp -O0)
target_include_directories(verilated SYSTEM PUBLIC ${verilator_root}/include ${verilator_root}/include/vltstd)
target_compile_definitions(verilated PUBLIC VM_TRACE=$<BOOL:${MEMFERRY_WAVEFORMS}>)
target_link_libraries(verilated PUBLIC Threads::Threads)

# Makes the models' headers, which clang-tidy needs.
add_custom_target(verilate)

# add_verilated_model(TOP LIST [ARGUMENT...]) defines the library verilated_TOP, whose header is VTOP.h.
# LIST names the sources, one a line and relative to itself. Included files lie in rtl/ beside it.
function(add_verilated_model top list)
  cmake_path(ABSOLUTE_PATH list)
  cmake_path(GET list PARENT_PATH design)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list})
  file(STRINGS ${list} sources)
  list(TRANSFORM sources PREPEND ${design}/)
  file(GLOB headers ${design}/rtl/*.svh)
  set(settings ${ARGN})
  list(FILTER settings INCLUDE REGEX "\\.vlt$")
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/V${top})
  # The low limit keeps 512-bit operations as calls, so there is less to compile.
  add_custom_command(OUTPUT ${folder}.cpp ${folder}/V${top}.h DEPENDS ${sources} ${headers} ${settings}
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}
    COMMAND ${verilator_program} --cc --assert -Wno-fatal -O3 --expand-limit 3 $<$<BOOL:${MEMFERRY_WAVEFORMS}>:--trace>
            $<$<BOOL:${MEMFERRY_WAVEFORMS}>:--trace-structs>
            --Mdir ${folder} --top-module ${top} -I${design}/rtl ${ARGN} ${sources}
    COMMAND sh -c "cat \"$0\"/*.cpp > \"$0.cpp\"" ${folder}
    COMMENT "Verilating ${top}" VERBATIM COMMAND_EXPAND_LISTS)
  add_custom_target(verilate_${top} DEPENDS ${folder}.cpp)
  add_dependencies(verilate verilate_${top})
  add_verilator_library(verilated_${top} ${folder}.cpp -O1)
  add_dependencies(verilated_${top} verilate_${top})
  target_include_directories(verilated_${top} SYSTEM PUBLIC ${folder})
  target_link_libraries(verilated_${top} PUBLIC verilated)
endfunction()
