#pragma once

#include <limits>
#include <optional>
#include <span>

#include "base/types/scheme.hpp"
#include "weights/packing.hpp"

namespace bitlathe {

// Bounds on a weight's numbers, which decide what kernels may assume.
struct Magnitudes {
  Magnitudes() = default;
  // Unless it is empty, `int8_scales` gets the step at which each row fits int8, but for a late global scale.
  Magnitudes(const Scheme& scheme, const Slab& slab, std::span<float> int8_scales = {});
  void include(const Magnitudes& other);

  // A power of two that brings every scale and scaled weight into the normal range of a 16-bit float, if there is one.
  [[nodiscard]] std::optional<double> boost(const Format& format, DType dtype) const;

  double finest_scale = std::numeric_limits<double>::infinity();  // zeros aside, and with the global scale
  double largest_scale = 0;
  double largest_value = 0;
  bool finite = true;     // no code is an infinity or a NaN
  bool fits_int8 = true;  // each row has its one of `int8_scales`
};

// Whether kernels/quant/requantize.py can round such weights to int8. Wider floats would lose too much by it.
bool can_be_requantized(const Scheme& scheme, const Packing& packing);

}  // namespace bitlathe
