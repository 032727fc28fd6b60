// What the IR's arithmetic means. Constant folding, a launch's setup and the simulator all compute with this.
#pragma once

#include <cstdint>
#include <string>

#include "compiler/ir/ir.hpp"

namespace bitlathe::ir {

// Computes `count` lanes. A cast ignores `b`.
using LaneFunction = void (*)(const Bits* a, const Bits* b, Bits* result, int count);

// Null if the type has no such operation.
LaneFunction binary_function(OpCode code, DType dtype);

// Null if there is no direct cast: 16-bit floats only convert to and from float32, and 8-bit floats not at all.
LaneFunction cast_function(DType from, DType to);

inline Bits compute(LaneFunction function, Bits a, Bits b = 0) {
  Bits result = 0;
  function(&a, &b, &result, 1);
  return result;
}

Bits bits_of_integer(DType dtype, std::int64_t value);  // wraps if it does not fit
Bits bits_of_float(DType dtype, double value);
std::int64_t integer_of(DType dtype, Bits bits);
bool fits(DType dtype, std::int64_t value);
std::string show_number(DType dtype, Bits bits);

}  // namespace bitlathe::ir
