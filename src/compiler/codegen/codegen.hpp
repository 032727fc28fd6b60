// Lowered IR -> source text. Only SYCL's includes a header.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "compiler/ir/ir.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe::codegen {

// The entry point takes the values of the kernel's parameters, in order.
std::string cuda_source(const ir::Kernel& kernel, const std::string& symbol);

// The entry point is `void(const uint64_t* values, int x, int y, int z)` and runs one block. Nothing else in the text
// has linkage, so kernels for different instruction sets can share a binary. A block that fails an assertion ends, and
// leaves the assertion's number, counted from 1, after the last of the values.
std::string cpu_source(const ir::Kernel& kernel, const std::string& symbol);

// The entry point takes a buffer and an offset in bytes for each pointer, and last a buffer for the number of an
// assertion that fails.
std::string opencl_source(const ir::Kernel& kernel, const std::string& symbol);

// The entry point takes the values of the kernel's parameters, and last where that number goes.
std::string hip_source(const ir::Kernel& kernel, const std::string& symbol);

// `symbol` is a function for the host. It takes a queue and the same, checks them, and submits the kernel. With
// BITLATHE_PACKED, one with "_packed" after its name has C's linkage, and takes the queue, an array of the values, the
// grid and the failure.
std::string sycl_source(const ir::Kernel& kernel, const std::string& symbol);

// An ASCII name as it is, and any other with its bytes in hexadecimal.
std::string ascii_name(std::string_view name);

// Kernels with different names have different symbols.
std::string symbol_of(const ir::Kernel& kernel);

inline std::string source(const ir::Kernel& kernel, const Target& target) {
  constexpr std::array printers{cuda_source, cpu_source, opencl_source, hip_source, sycl_source};
  return printers.at(static_cast<int>(target.family))(kernel, symbol_of(kernel));
}

}  // namespace bitlathe::codegen
