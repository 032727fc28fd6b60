cmake_minimum_required(VERSION 3.25)
project(fuzz LANGUAGES CXX)

get_filename_component(root ${PROJECT_SOURCE_DIR}/../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
include_directories(${root}/include ${root}/src)
add_compile_options(-O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=fuzzer,address,undefined)

file(GLOB sources CONFIGURE_DEPENDS ${root}/src/base/support/*.cpp ${root}/src/base/types/*.cpp)
add_library(common OBJECT ${sources})

file(GLOB sources CONFIGURE_DEPENDS ${root}/src/checkpoints/*.cpp)
add_executable(readers readers.cpp ${sources}
  ${root}/src/runtime/backends/cpu/cgroup.cpp ${root}/src/runtime/backends/cpu/thread_pool.cpp)
target_link_libraries(readers PRIVATE common)

add_executable(bundles bundles.cpp ${root}/src/runtime/bundle/file.cpp ${root}/src/runtime/bundle/keys.cpp
  ${root}/src/runtime/backends/cpu/cgroup.cpp ${root}/src/runtime/backends/cpu/thread_pool.cpp)
target_link_libraries(bundles PRIVATE common sodium zstd)

file(GLOB sources CONFIGURE_DEPENDS ${root}/src/graph/onnx/*.cpp)
foreach(name graph/einsum graph/expression graph/fold graph/functions graph/graph graph/indices compiler/ir/arithmetic
    runtime/backends/cpu/cgroup runtime/backends/cpu/thread_pool)
  list(APPEND sources ${root}/src/${name}.cpp)
endforeach()
add_executable(importer importer.cpp ${sources})
target_link_libraries(importer PRIVATE common)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS ${root}/kernels/*.py)
add_custom_command(
  OUTPUT kernel_files.cpp
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${root}/kernels -DOUTPUT=kernel_files.cpp -P ${root}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} VERBATIM)
file(GLOB sources CONFIGURE_DEPENDS ${root}/src/base/layout/*.cpp ${root}/src/compiler/*/*.cpp)
add_executable(front_end front_end.cpp kernel_files.cpp ${sources})
target_link_libraries(front_end PRIVATE common)
