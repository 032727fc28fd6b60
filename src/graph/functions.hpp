// What each Function computes on the host, and how a kernel spells it.
#pragma once

#include <string_view>

#include "compiler/ir/arithmetic.hpp"
#include "graph/expression.hpp"

namespace bitlathe::graph {

// With a {} for each operand. The names are those of kernels/graph/functions.py.
std::string_view spelling_of(Function function);

// About how many operations it becomes in a kernel.
std::size_t code_size_of(Function function);

// Throws if operands of this type have no such function.
DType result_type(Function function, DType dtype);

void compute(Function function, DType dtype, const ir::Bits* a, const ir::Bits* b, ir::Bits* result, int count);

}  // namespace bitlathe::graph
