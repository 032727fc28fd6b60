#pragma once

#include "runtime/launch.hpp"

namespace bitlathe {

// y = activation(gates) * ups, for matrices of one shape. y is dense, and may be `ups`.
void add_gating(LaunchList& list, const ArrayView& gates, const ArrayView& ups, const ArrayView& y, int activation);

// logits = cap * tanh(logits / cap)
void add_soft_cap(LaunchList& list, const ArrayView& logits, double cap);

}  // namespace bitlathe
