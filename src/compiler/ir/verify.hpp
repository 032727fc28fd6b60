#pragma once

#include "compiler/ir/ir.hpp"

namespace bitlathe::ir {

// Throws, with the source line, if a value is used where it is not defined or an operation has the wrong types.
void verify(const Kernel& kernel);

}  // namespace bitlathe::ir
