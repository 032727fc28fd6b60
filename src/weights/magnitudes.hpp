#pragma once

#include <limits>
#include <optional>

#include "base/types/scheme.hpp"

namespace bitlathe {

// Bounds on a weight's numbers, which decide what kernels may assume.
struct Magnitudes {
  Magnitudes() = default;
  Magnitudes(const Scheme& scheme, const Slab& slab);
  void include(const Magnitudes& other);

  // A power of two that brings every scale and scaled weight into the normal range of a 16-bit float, if there is one.
  [[nodiscard]] std::optional<double> boost(const Format& format, DType dtype) const;

  double finest_scale = std::numeric_limits<double>::infinity();  // zeros aside, and with the global scale
  double largest_scale = 0;
  double largest_value = 0;
  bool finite = true;  // no code is an infinity or a NaN
};

}  // namespace bitlathe
