// A Weight as a kernel's `T.Weight` parameter, which is the struct in kernels/tiles/weights.py.
#pragma once

#include <string>
#include <vector>

#include "compiler/lang/outline.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

// Those that are passed at launch. Refuses a stack, and a weight that moves between tiers.
std::vector<Argument> weight_fields(const std::string& parameter, const PackedWeight& weight);

// Its `scheme`, as it would be packed for that target.
lang::Constants weight_constants(const std::string& parameter, const PackedWeight& weight, const Target& target);

// Where there is no call, a constant that names a format for such a parameter stands for a weight as `quantize` makes
// it.
lang::Constants with_described_weights(lang::Constants constants, const lang::Signature& signature,
                                       const Target& target);

}  // namespace bitlathe
