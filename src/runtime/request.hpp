#pragma once

#include <string>

#include "compiler/ir/ir.hpp"
#include "compiler/ir/target.hpp"
#include "compiler/lang/lang.hpp"

namespace bitlathe {

// A kernel, with all that is fixed when it is compiled. Compiling needs no device.
struct Request {
  std::string module;  // of the library; or empty, and then the kernel is in `program`
  std::string name;
  lang::Constants constants = {};
  lang::Program program = {};
  const Target* target = nullptr;  // one below the device's, if the text was written for that

  // Equal for equal requests.
  [[nodiscard]] std::string key() const;
  [[nodiscard]] ir::Kernel lowered(const Target& chosen, lang::Portion portion = lang::Portion::whole) const;
};

}  // namespace bitlathe
