#pragma once

#include <functional>
#include <string>

#include "compiler/ir/ir.hpp"

namespace bitlathe::ir {

// The kernel as text for people. Values are numbered in the order in which they appear.
std::string print(const Kernel& kernel);

// The text of an assertion or a print, with its holes filled by the operands at those positions.
std::string message_of(const Kernel& kernel, const Op& op, const std::function<Bits(std::size_t)>& operand);

// The report of an assertion in a kernel's body, on a device that does not tell its values.
std::string failure_of(const Op& assertion);

}  // namespace bitlathe::ir
