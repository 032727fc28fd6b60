#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ir/ir.hpp"
#include "ir/target.hpp"

namespace bitlathe {

// A cubin or a shared library. The figures are ptxas's, for each thread, so a CPU's has none.
struct Binary {
  std::string code = {};
  std::optional<std::int64_t> registers = {};
  std::optional<std::int64_t> spilled_bytes = {};  // of stores
};

Binary binary_of(const ir::Kernel& kernel, const Target& target);

}  // namespace bitlathe
