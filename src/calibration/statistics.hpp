// What calibration learns of one matmul y = x @ W.T, where x comes from the rounded layers before it. The rounded W is
// to give the float model's y from that x, so it minimizes
//
//     |x @ (W - rounded).T + drift|^2,    where drift = the float model's y - x @ W.T
//
// which needs only the Hessian x.T @ x, and x.T @ drift.
#pragma once

#include "calibration/algebra.hpp"

namespace bitlathe::calibration {

// Some rows of a matrix, and how much each counts.
struct Samples {
  ArrayView x;
  std::optional<ArrayView> weights = {};
  std::optional<ArrayView> rows = {};  // by default, all
};

// With H = L @ L.T, the loss is |(W - rounded) @ L + carried.T|^2.
struct Factor {
  Array lower;  // L [K, K], without its diagonal
  Array pivots;
  std::optional<ArrayView> carried;  // [K, N], in the memory of `lower`
};

class Statistics {
 public:
  // With no `outputs`, the drift is taken for 0.
  Statistics(Algebra& algebra, std::int64_t columns, std::int64_t outputs = 0);

  void add(const Samples& samples);

  // The drift is given by the float model's x, or by both results. It belongs to one of two independent halves of the
  // text.
  void add_with_exact_x(const Samples& samples, const ArrayView& exact_x, int half);
  void add_with_results(const Samples& samples, const ArrayView& exact_y, const ArrayView& y, int half);

  [[nodiscard]] bool has_drift() const { return outputs_ > 0; }

  // Once, at the end. `weights` is W.T, padded; only a drift needs all of it. Empty if x was never other than 0.
  std::optional<Factor> factor(const ArrayView& weights);

 private:
  ArrayView staged(Array& room, const Samples& samples, Mix terms, std::int64_t width);
  ArrayView add_to_hessian(const Samples& samples);
  [[nodiscard]] ArrayView drift(int half) const;
  bool damp();
  ArrayView trusted_drift();

  Algebra* algebra_;
  std::int64_t columns_;  // padded, and so are the outputs
  std::int64_t outputs_;
  std::int64_t count_ = 0;             // of samples
  Array augmented_;                    // the Hessian, and beside it x.T @ drift for each half
  std::array<Array, 2> input_drifts_;  // (exact x - x).T @ x
  Array staged_x_;
  Array staged_drift_;
};

}  // namespace bitlathe::calibration
