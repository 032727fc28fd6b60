// What can be learnt from source text without compiling a kernel.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/layout/layout.hpp"
#include "compiler/lang/lang.hpp"

namespace bitlathe::lang {

struct Signature {
  enum class Kind : std::uint8_t { scalar, tensor, any_tensor };
  struct Parameter {
    std::string name;
    Kind kind;
  };

  std::string name;
  std::vector<Parameter> parameters = {};  // those that take an argument at launch
  std::vector<std::string> constants = {};
  std::map<std::size_t, std::string> weights = {};  // each T.Weight, by the place of its first field in `parameters`
};

// Of the kernel that `elaborate` would take.
Signature signature_of(const Program& program, std::string_view name, const Target& target);

std::vector<std::string> kernels_of(const Program& program, const Target& target);

// A tuple of them in a module of the library.
std::vector<std::string> strings_in(std::string_view module, const std::string& name);

// The value of an expression in which `_bitlathe` is the package.
Layout layout_spelled(std::string_view expression);

}  // namespace bitlathe::lang
