# Builds for 64-bit Arm with Debian's cross-compiler, and runs what it builds under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# The cross-compiler comes with no libsodium or libzstd, and the program that runs here opens no bundle.
set(sodium_library -Wl,-z,lazy CACHE STRING "")
set(zstd_library -Wl,-z,lazy CACHE STRING "")
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,--allow-shlib-undefined)
