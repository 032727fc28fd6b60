add_executable(every_format every_format.cpp)
target_link_libraries(every_format PRIVATE bitlathe settings)
if(CMAKE_CROSSCOMPILING)
  add_test(NAME every_format COMMAND every_format)
  set_tests_properties(every_format PROPERTIES ENVIRONMENT BITLATHE_TARGET=cpu:neon)
  add_test(NAME without_dot_products COMMAND every_format)
  set_tests_properties(without_dot_products PROPERTIES ENVIRONMENT QEMU_CPU=cortex-a53)
  return()
endif()
foreach(level IN LISTS levels)
  add_test(NAME every_format_${level} COMMAND every_format)
  set_tests_properties(every_format_${level} PROPERTIES ENVIRONMENT BITLATHE_TARGET=cpu:${level}
    SKIP_REGULAR_EXPRESSION "this processor lacks")
endforeach()

find_package(GTest REQUIRED)
find_library(rapidcheck rapidcheck REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(cpp_tests ${sources})
target_link_libraries(cpp_tests PRIVATE bitlathe settings GTest::gtest_main ${rapidcheck})
unite_folders(cpp_tests)
add_test(NAME calibration_tests COMMAND cpp_tests --gtest_filter=*Calibration*)
add_test(NAME cpp_tests COMMAND cpp_tests --gtest_filter=-*Calibration*)
set_tests_properties(calibration_tests cpp_tests PROPERTIES COST 10
  ENVIRONMENT "RC_PARAMS=seed=1;BITLATHE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")

# ThreadSanitizer cannot share a program with the other sanitizers.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB sources CONFIGURE_DEPENDS threads/*.cpp ${root}/runtime/queue/*.cpp ${root}/runtime/tiers/*.cpp)
foreach(name runtime/backends/cpu/cgroup runtime/backends/cpu/thread_pool runtime/engine runtime/numa runtime/timeline
    llm/kv_cache llm/scheduler llm/step_loop
    base/support/cancellation base/support/environment base/support/files base/support/fork base/support/input_file
    base/support/text base/types/array_view base/types/dtype)
  list(APPEND sources ${root}/${name}.cpp)
endforeach()
add_executable(thread_tests ${sources})
target_include_directories(thread_tests PRIVATE ${root} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(thread_tests PRIVATE -fsanitize=thread -O0 $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
target_link_options(thread_tests PRIVATE -fsanitize=thread)
target_link_libraries(thread_tests PRIVATE GTest::gtest_main ${zstd_library})
unite_folders(thread_tests)
add_test(NAME thread_tests COMMAND thread_tests)
set_tests_properties(thread_tests PROPERTIES ENVIRONMENT BITLATHE_NUM_THREADS=4)
