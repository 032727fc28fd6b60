#pragma once

#include <optional>

#include "runtime/launch.hpp"

namespace bitlathe {

// residual = (residual + added) * scale, and normed = residual / rms(residual) * weight. Weights are float32.
struct RmsNorm {
  ArrayView residual;                    // float32 [rows, width]
  std::optional<ArrayView> weight = {};  // without one, `normed` is a copy
  ArrayView normed;
  double epsilon = 0;
  double scale = 1;
  std::optional<ArrayView> added = {};         // of normed's type
  std::optional<ArrayView> added_weight = {};  // of a norm that it goes through first
};

LaunchList norm_launches(const Device::Facts& device, const RmsNorm& norm);

// target[i] = source[rows[i]]
LaunchList gather_launches(const ArrayView& source, const ArrayView& rows, const ArrayView& target);

}  // namespace bitlathe
