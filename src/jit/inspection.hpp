#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "jit/user_kernels.hpp"

namespace bitlathe {

// What a call compiles to. Registers and spills are as in a Binary.
struct Inspection {
  std::string ir;
  std::string source;
  int threads;
  std::int64_t shared_bytes;
  std::optional<std::int64_t> registers;
  std::optional<std::int64_t> spilled_bytes;
  std::map<std::string, ir::Tile> fragments;  // by the name in the source; of two with one name, the later
};

// With no target it is for the device that has the arrays, where the kernel is then ready to run.
Inspection inspect(const UserKernel& kernel, const Call& call, const Target* target);

}  // namespace bitlathe
