# Also a project of its own, with nothing but kernels/: for a GPU machine, and to cross-compile for NEON.
cmake_minimum_required(VERSION 3.18)
project(kernels_tests LANGUAGES C)

if(NOT TARGET kernels)
  add_subdirectory(../../kernels kernels)
endif()

add_library(kernels_properties STATIC properties.c reference.c sample.c)
target_include_directories(kernels_properties PUBLIC ../..)
target_compile_options(kernels_properties PRIVATE -ffp-contract=off)
target_link_libraries(kernels_properties PUBLIC m)

foreach(program check bench)
  add_executable(kernels_${program} ${program}.c)
  target_link_libraries(kernels_${program} PRIVATE kernels_properties kernels)
endforeach()

if(CKPTFS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(kernels_bench_gpu bench_gpu.c)
  target_link_libraries(kernels_bench_gpu PRIVATE kernels_properties kernels CUDA::cudart_static)
endif()

if(CMAKE_PROJECT_NAME STREQUAL PROJECT_NAME)
  return()
endif()

# The real GPU sources, over a CUDA runtime that runs them on the CPU.
set(cuda ../../kernels/cuda)
add_library(kernels_emulated STATIC emulator/runtime.c ${cuda}/transfer.c ${cuda}/gpu.c ${cuda}/grid.c
  ${cuda}/elements.cu ${cuda}/blocks.cu)
set_source_files_properties(${cuda}/elements.cu ${cuda}/blocks.cu PROPERTIES LANGUAGE C COMPILE_OPTIONS -xc)
target_include_directories(kernels_emulated PUBLIC emulator)
target_compile_options(kernels_emulated PRIVATE -ffp-contract=off -UNDEBUG)
target_link_libraries(kernels_emulated PUBLIC kernels_core)

add_executable(kernels_check_emulated check.c)
target_link_libraries(kernels_check_emulated PRIVATE kernels_properties kernels_emulated)

add_executable(kernels_bench_gpu_emulated bench_gpu.c)
target_link_libraries(kernels_bench_gpu_emulated PRIVATE kernels_properties kernels_emulated)
add_test(NAME kernels_bench_gpu_emulated COMMAND kernels_bench_gpu_emulated 0 16384)

foreach(name test_device test_pool)
  add_executable(kernels_${name} ${name}.c)
  target_link_libraries(kernels_${name} PRIVATE kernels_properties kernels_emulated PkgConfig::CMOCKA)
  add_test(NAME kernels_${name} COMMAND kernels_${name})
endforeach()

add_test(NAME kernels_scalar COMMAND kernels_check scalar 3)
add_test(NAME kernels_cuda_emulated COMMAND kernels_check_emulated cuda 3)
if(CKPTFS_CUDA)
  add_test(NAME kernels_gpu COMMAND kernels_check cuda 3)
  set_tests_properties(kernels_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_test(NAME kernels_neon COMMAND kernels_check neon 3)
  return()
endif()
add_test(NAME kernels_avx2 COMMAND kernels_check avx2 3)
if(NOT "$ENV{CI}")
  set_tests_properties(kernels_avx2 PROPERTIES SKIP_RETURN_CODE 77)
endif()

# Built when the test runs, so that an ordinary build needs no cross compiler. Sanitizers would not reach it.
if(NOT CKPTFS_SANITIZE)
  add_test(NAME kernels_neon COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/aarch64
    --build-generator ${CMAKE_GENERATOR} --build-target kernels_check --build-noclean
    --build-options -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCKPTFS_CUDA=OFF
      -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
      -DCMAKE_EXE_LINKER_FLAGS=-static
    --test-command qemu-aarch64 ./kernels_check neon 1)
endif()
