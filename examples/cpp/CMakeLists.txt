cmake_minimum_required(VERSION 3.16)
project(example LANGUAGES C CXX)
find_package(bitlathe REQUIRED)

add_executable(matmul_cpp matmul.cpp)
add_executable(matmul_c matmul.c)
target_link_libraries(matmul_cpp PRIVATE bitlathe::bitlathe)
target_link_libraries(matmul_c PRIVATE bitlathe::bitlathe)
