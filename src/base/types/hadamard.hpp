// Hadamard matrices, which have only 1 and -1 and orthogonal rows, and fast products with them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace bitlathe {

// An orthogonal matrix T, as a small or a thin factor and one of Sylvester's, of the size `run`:
//
//   T[i * run + a, j * run + b] = factor[i * run + a, j] * H[a, b]
//
// Any matrix has this form with a run of 1. The longer the run, the faster its products.
class Rotation {
 public:
  static std::optional<Rotation> sylvester(std::int64_t size);

  // What QuaRot takes for this size: one of Paley's or Williamson's matrices, times one of Sylvester's.
  static std::optional<Rotation> of_quarot(std::int64_t size);

  // From a row-major Hadamard matrix at any scale. Nothing if its entries differ in magnitude.
  static std::optional<Rotation> of_signs(std::span<const float> matrix, std::int64_t size);

  [[nodiscard]] std::int64_t size() const { return run_ * runs_; }

  // Multiplies each `size` of the values, as a column, by T or by its transpose.
  void apply(std::span<float> values, bool transposes) const;

 private:
  Rotation(std::int64_t run, std::int64_t runs, const auto& sign_at);

  std::int64_t run_;
  std::int64_t runs_;
  std::vector<float> factor_;  // [i, j, a]
};

}  // namespace bitlathe
