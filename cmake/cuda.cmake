# Finds NVIDIA's headers: in the wheels that pyproject.toml names, or else in a toolkit. Nothing is linked, since
# the driver is loaded at run time. Sets cuda_headers to a folder that holds them, or leaves it empty.
option(MEMFERRY_CUDA "Build the cuda engine, if NVIDIA's headers are found" ON)
set(cuda_headers "")
if(MEMFERRY_CUDA)
  file(GLOB site_folders ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages)
  if(Python_EXECUTABLE)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                    OUTPUT_VARIABLE import_folders)
    list(PREPEND site_folders ${import_folders})
  endif()
  foreach(header cuda nvml)
    find_file(${header}_h ${header}.h HINTS ${site_folders} ENV CUDA_HOME PATHS /usr/local/cuda
              PATH_SUFFIXES nvidia/cuda_runtime/include nvidia/nvml_dev/include include NO_CACHE)
  endforeach()
  if(cuda_h)
    file(STRINGS ${cuda_h} new_enough REGEX "CUresult CUDAAPI cuCtxRecordEvent")
  endif()
  if(new_enough AND nvml_h)
    # pip's build folder has another name each time, which would make every object stale.
    set(cuda_headers ${PROJECT_BINARY_DIR}/nvidia)
    file(MAKE_DIRECTORY ${cuda_headers})
    file(COPY_FILE ${cuda_h} ${cuda_headers}/cuda.h ONLY_IF_DIFFERENT)
    file(COPY_FILE ${nvml_h} ${cuda_headers}/nvml.h ONLY_IF_DIFFERENT)
  endif()
endif()
if(NOT cuda_headers)
  message(STATUS "This build lacks CUDA: it needs MEMFERRY_CUDA, and cuda.h and nvml.h of CUDA 12.5 or later")
endif()
