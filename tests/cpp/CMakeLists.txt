find_package(GTest REQUIRED)
find_library(rapidcheck rapidcheck REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX thread_pool_test)
add_executable(cpp_tests ${sources})
target_link_libraries(cpp_tests PRIVATE bitlathe settings GTest::gtest_main ${rapidcheck})
add_test(NAME cpp_tests COMMAND cpp_tests)
set_tests_properties(cpp_tests PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1;BITLATHE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")

# ThreadSanitizer cannot share a program with the other sanitizers.
set(root ${PROJECT_SOURCE_DIR}/src)
add_executable(thread_pool_test thread_pool_test.cpp ${root}/runtime/cpu/thread_pool.cpp ${root}/support/environment.cpp ${root}/support/text.cpp)
target_include_directories(thread_pool_test PRIVATE ${root} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(thread_pool_test PRIVATE -fsanitize=thread)
target_link_options(thread_pool_test PRIVATE -fsanitize=thread)
target_link_libraries(thread_pool_test PRIVATE GTest::gtest_main)
add_test(NAME thread_pool_test COMMAND thread_pool_test)
set_tests_properties(thread_pool_test PROPERTIES ENVIRONMENT BITLATHE_NUM_THREADS=4)
