#pragma once

#include <string>

#include "ir/ir.hpp"

namespace bitlathe::ir {

// The kernel as text for people. Values are numbered in the order in which they appear.
std::string print(const Kernel& kernel);

}  // namespace bitlathe::ir
