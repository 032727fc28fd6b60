#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/device.hpp"

namespace bitlathe::cpu {

std::unique_ptr<Device> open();

// A shared library, from the system's C++ compiler.
std::string compile(const std::string& source, const Target& target);

using Entry = void(const unsigned long long* values, int x, int y, int z);

// The library's kernels, which the build generates and compiles for each instruction set.
struct Precompiled {
  std::string_view target;
  std::string_view key;  // of the request
  Entry* entry;
};
std::span<const Precompiled> precompiled_kernels();

}  // namespace bitlathe::cpu
