cmake_minimum_required(VERSION 3.25)
project(bitlathe VERSION 0.1.0 LANGUAGES CXX)

option(BITLATHE_PYTHON "Build the Python module" OFF)
option(BITLATHE_UNITY "Compile each folder as one unit, which shortens a full build" ON)
option(BITLATHE_MATMUL_ONLY "For a test under emulation: leave out checkpoints, models and all but the C++ matmul" OFF)
option(BITLATHE_TESTS "Build the C++ tests" OFF)
set(BITLATHE_SANITIZE "" CACHE STRING "The sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -ftree-vectorize -fno-trapping-math -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../lib")
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()

# These are used as headers or linked statically, so what is built needs none of them.
include(cmake/headers.cmake)
find_package(Threads REQUIRED)
include(cmake/unity.cmake)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE include src)
target_include_directories(settings SYSTEM INTERFACE ${header_folders})
target_compile_definitions(settings INTERFACE BITLATHE_VERSION="${PROJECT_VERSION}")
target_compile_options(settings INTERFACE -Wall -Wextra -ffp-contract=off -ffile-prefix-map=${PROJECT_SOURCE_DIR}=.)
if(BITLATHE_SANITIZE)
  target_compile_options(settings INTERFACE -fsanitize=${BITLATHE_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  target_compile_options(settings INTERFACE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)  # in libstdc++ 12
  target_link_options(settings INTERFACE -fsanitize=${BITLATHE_SANITIZE})
endif()

# The compiler comes first, because the build runs it to make the CPU's kernels.
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.py kernels/*.txt)
add_custom_command(
  OUTPUT kernel_files.cpp
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${PROJECT_SOURCE_DIR}/kernels -DOUTPUT=kernel_files.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} cmake/embed_kernels.cmake VERBATIM)
file(GLOB basic_sources CONFIGURE_DEPENDS src/base/support/*.cpp src/compiler/ir/target.cpp)
add_library(basics OBJECT ${basic_sources})
target_link_libraries(basics PRIVATE settings)
unite_folders(basics)
file(GLOB compiler_sources CONFIGURE_DEPENDS
  src/base/types/*.cpp src/base/layout/*.cpp src/compiler/*/*.cpp
  src/runtime/request.cpp src/ops/requests.cpp src/ops/matmul/requests.cpp src/weights/cpu_decoding.cpp src/weights/scheme_constants.cpp)
list(REMOVE_ITEM compiler_sources ${basic_sources})
add_library(compiler OBJECT ${compiler_sources} kernel_files.cpp)
target_link_libraries(compiler PUBLIC settings ${CMAKE_DL_LIBS})
unite_folders(compiler)
include(cmake/cpu_kernels.cmake)

# The probe is built of what knows the hardware, and of nothing that depends on a target.
file(GLOB hardware_sources CONFIGURE_DEPENDS src/runtime/hardware/*.cpp)
add_library(hardware OBJECT ${hardware_sources})
target_link_libraries(hardware PRIVATE settings)
unite_folders(hardware)
add_library(bitlathe_probe SHARED src/probe.cpp)
target_link_libraries(bitlathe_probe PRIVATE hardware basics settings ${CMAKE_DL_LIBS})
target_link_options(bitlathe_probe PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/cmake/probe.map -Wl,--gc-sections)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS
  src/runtime/*.cpp src/checkpoints/*.cpp src/weights/*.cpp src/ops/*.cpp src/jit/*.cpp src/graph/*.cpp src/llm/*.cpp
  src/calibration/*.cpp src/bundling/*.cpp src/api/*.cpp)
list(REMOVE_ITEM library_sources ${compiler_sources} ${hardware_sources})
if(BITLATHE_MATMUL_ONLY)
  list(FILTER library_sources EXCLUDE REGEX "/src/(checkpoints|graph|llm|calibration|bundling|api|weights/(saving|loading)|jit/autotune)[/.]")
endif()
add_library(bitlathe SHARED ${library_sources} ${cpu_kernel_index})
target_link_libraries(bitlathe PRIVATE compiler basics hardware cpu_kernels ${sodium_library} ${zstd_library} Threads::Threads)
add_dependencies(bitlathe bitlathe_probe)
unite_folders(bitlathe)
target_link_options(bitlathe PRIVATE -Wl,-Bsymbolic-functions -Wl,--exclude-libs,ALL)
target_include_directories(bitlathe INTERFACE $<INSTALL_INTERFACE:include>)
target_compile_features(bitlathe INTERFACE cxx_std_20)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(cli ${cli_sources})
target_link_libraries(cli PRIVATE bitlathe settings)
unite_folders(cli)
set_target_properties(cli PROPERTIES OUTPUT_NAME bitlathe)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(bitlathe-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS bitlathe EXPORT bitlathe LIBRARY DESTINATION lib)
install(TARGETS bitlathe_probe LIBRARY DESTINATION lib)
install(TARGETS cli RUNTIME DESTINATION bin)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT bitlathe NAMESPACE bitlathe:: FILE bitlathe-config.cmake DESTINATION lib/cmake/bitlathe)
install(FILES ${PROJECT_BINARY_DIR}/bitlathe-config-version.cmake DESTINATION lib/cmake/bitlathe)

if(BITLATHE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_subdirectory(python)
endif()
if(BITLATHE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
