#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "compiler/ir/ir.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe {

// What a target's compiler makes of a kernel, through the disk cache. Only those for CUDA and HIP give figures, which
// are for each thread.
struct Binary {
  std::string code = {};
  std::optional<std::int64_t> registers = {};
  std::optional<std::int64_t> spilled_bytes = {};  // CUDA's stores, or all of HIP's scratch memory
};

Binary binary_of(const ir::Kernel& kernel, const Target& target);
Binary binary_of(const std::string& source, const Target& target);

// PTX, or SPIR-V without its names.
std::string portable_form_of(const std::string& source, const Target& target);

}  // namespace bitlathe
