# The CPU's kernels: generated from kernels/, and compiled once for each instruction set with that set's flags alone.
set(levels scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND levels avx2 avxvnni avx512 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND levels neon)
endif()

set(BITLATHE_GENERATOR "" CACHE FILEPATH "generate_cpu_kernels from a native build of these sources, to use in place of this build's")
if(BITLATHE_GENERATOR)
  set(generator ${BITLATHE_GENERATOR})
else()
  add_executable(generate_cpu_kernels tools/generate_cpu_kernels.cpp)
  target_link_libraries(generate_cpu_kernels PRIVATE compiler basics)
  set(generator generate_cpu_kernels)
endif()

set(folder ${PROJECT_BINARY_DIR}/cpu_kernels)
set(cpu_kernel_index ${folder}/index.cpp)
file(MAKE_DIRECTORY ${folder})
set(parts 6)
set(sources "")
foreach(level IN LISTS levels)
  foreach(part RANGE 1 ${parts})
    list(APPEND sources ${folder}/${level}_${part}.cpp)
    set_source_files_properties(${folder}/${level}_${part}.cpp PROPERTIES COMPILE_OPTIONS @${folder}/${level}.flags)
  endforeach()
endforeach()
add_custom_command(
  OUTPUT ${sources} ${cpu_kernel_index}
  COMMAND ${generator} ${folder} ${parts} ${levels}
  DEPENDS ${generator} VERBATIM)

add_library(cpu_kernels OBJECT ${sources})
target_compile_options(cpu_kernels PRIVATE $<IF:$<CONFIG:Debug>,-O0,-O2> -g0 -fno-tree-slp-vectorize -ffp-contract=off -fwrapv -fno-strict-aliasing -w -Wno-psabi)
if(BITLATHE_SANITIZE)
  # AddressSanitizer checks each access, by a call, which compiles several times as fast as a check in line.
  target_compile_options(cpu_kernels PRIVATE -fsanitize=${BITLATHE_SANITIZE} -fno-sanitize-recover=all
    -fno-sanitize=null,alignment,pointer-overflow,object-size
    $<IF:$<CXX_COMPILER_ID:GNU>,--param=,-mllvm=->asan-instrumentation-with-call-threshold=0)
endif()
