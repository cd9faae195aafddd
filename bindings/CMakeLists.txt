find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(SKBUILD_SABI_VERSION)
  # Python 3.11's stable ABI is too small for nanobind's own library, so nanobind-backend supplies that.
  set(stable_abi BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE ${stable_abi} ${sources})
unite_by_folder(_core ${sources})
target_link_libraries(_core PRIVATE memferry)
# First, since Debian links its own older NumPy into Python's headers.
target_include_directories(_core SYSTEM BEFORE PRIVATE ${Python_NumPy_INCLUDE_DIRS})

# The build tree holds a whole package, so PYTHONPATH=<build>/python runs it under a sanitizer.
set(package ${PROJECT_BINARY_DIR}/python/memferry)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/memferry/*)
foreach(entry ${entries})
  cmake_path(GET entry FILENAME name)
  if(NOT name STREQUAL "__pycache__")
    file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
  endif()
endforeach()

file(CREATE_LINK ${PROJECT_BINARY_DIR}/libmemferry_malloc.so.0 ${package}/libmemferry_malloc.so.0 SYMBOLIC)

add_library(pocl_fixes MODULE ${PROJECT_SOURCE_DIR}/src/cluster/pocl_fixes.cpp)
target_link_libraries(pocl_fixes PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(pocl_fixes PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(_core pocl_fixes)

install(TARGETS _core pocl_fixes LIBRARY DESTINATION memferry COMPONENT python)
install(TARGETS memferry memferry_malloc LIBRARY DESTINATION memferry COMPONENT python NAMELINK_SKIP)
