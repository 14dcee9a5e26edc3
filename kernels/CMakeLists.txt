# Builds alone (cmake -S kernels) or as a subdirectory, and gives the static library `kernels`.
cmake_minimum_required(VERSION 3.18)
project(kernels LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
find_package(Threads REQUIRED)
get_filename_component(root .. ABSOLUTE)

find_program(CKPTFS_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CKPTFS_NVCC)
  set(has_nvcc ON)
endif()
option(CKPTFS_CUDA "Build the CUDA back end" ${has_nvcc})
set(CKPTFS_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to compile for, if not Turing to Blackwell; the last also gets PTX")

# Everything but the GPU, so that the tests can pair it with an emulated one.
add_library(kernels_core OBJECT
  kernels.c block.c cursor.c device.c pool.c race.c cpu/cpu.c cpu/tile.c cpu/loops.c cpu/scalar.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(kernels_core PRIVATE cpu/avx2.c)
  set_source_files_properties(cpu/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(kernels_core PRIVATE cpu/neon.c)
endif()
target_include_directories(kernels_core PUBLIC ${root})
target_compile_definitions(kernels_core PUBLIC _GNU_SOURCE)
target_compile_options(kernels_core PRIVATE -ffp-contract=off -fno-math-errno -UNDEBUG)
target_link_libraries(kernels_core PUBLIC Threads::Threads m)

add_library(kernels STATIC)
target_compile_options(kernels PRIVATE -UNDEBUG)
target_link_libraries(kernels PUBLIC kernels_core)

if(NOT CKPTFS_CUDA)
  target_sources(kernels PRIVATE cuda/absent.c)
  return()
endif()
if(NOT CKPTFS_NVCC)
  message(FATAL_ERROR "CKPTFS_CUDA is on but nvcc was not found; set CKPTFS_NVCC or turn it off")
endif()
get_filename_component(CUDAToolkit_ROOT ${CKPTFS_NVCC}/../.. ABSOLUTE CACHE)
find_package(CUDAToolkit REQUIRED)

# Code for 80 also runs on 86 and 87, and so on. An older nvcc leaves the newest GPUs to the PTX.
set(architectures ${CKPTFS_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(COMMAND ${CKPTFS_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 75 80 89 90 100 110 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
endif()

# nvcc runs as a plain command: CMake's CUDA language would link every user with the C++ runtime.
set(nvcc_options -O2 -lineinfo --fmad=false --prec-div=true --prec-sqrt=true --ftz=false -std=c++17 -I${root}
  -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics -Xfatbin=-compress-all
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
foreach(architecture IN LISTS architectures)
  list(APPEND nvcc_options -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET architectures -1 newest)
list(APPEND nvcc_options -gencode=arch=compute_${newest},code=compute_${newest})
if(CKPTFS_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings -Xptxas=--warning-as-error)
endif()
file(GLOB headers CONFIGURE_DEPENDS *.h cuda/*.h)
foreach(name elements blocks)
  add_custom_command(OUTPUT ${name}.o
    COMMAND ${CKPTFS_NVCC} ${nvcc_options} -c ${CMAKE_CURRENT_SOURCE_DIR}/cuda/${name}.cu -o ${name}.o
    DEPENDS cuda/${name}.cu ${headers}
    VERBATIM)
  target_sources(kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
endforeach()

target_sources(kernels PRIVATE cuda/transfer.c cuda/driver.c cuda/gpu.c cuda/grid.c)
target_link_libraries(kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
