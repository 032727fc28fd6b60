#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/device.hpp"

namespace bitlathe::opencl {

// Over all platforms, with GPUs first. Throws if there is no loader or no device.
int device_count();

std::unique_ptr<Device> open(std::int64_t ordinal);

// A SPIR-V module of OpenCL C, by the programs that BITLATHE_CLANG and BITLATHE_LLVM_SPIRV name.
std::string compile_spirv(const std::string& source);

// A binary for a card such as "pvc", by Intel's offline compiler.
std::string compile_for_intel(const std::string& source, const std::string& card);

// Without the names of variables and functions, and other debugging notes. The entry point keeps its name.
std::string stripped(const std::string& module);

}  // namespace bitlathe::opencl
