#include "calibration/statistics.hpp"

#include <cmath>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe::calibration {
namespace {

// The Hessian's diagonal grows by these shares of each entry and of their mean. That is far more than GPTQ's 1%, and
// keeps the rounding from fitting the calibration text at the cost of all others.
constexpr double own_damping = 0.14;
constexpr double mean_damping = 0.18;

}  // namespace

Statistics::Statistics(Algebra& algebra, std::int64_t columns, std::int64_t outputs)
    : algebra_(&algebra),
      columns_(round_up(columns, panel)),
      outputs_(round_up(outputs, panel)),
      augmented_(algebra.zeros(columns_, columns_ + 2 * outputs_)) {}

ArrayView Statistics::drift(int half) const {
  return column_slice(augmented_.view, columns_ + half * outputs_, outputs_);
}

ArrayView Statistics::staged(Array& room, const Samples& samples, Mix terms, std::int64_t width) {
  const std::int64_t count = samples.rows.value_or(samples.x).shape[0];
  if (!room.memory || room.view.shape[0] < count) room = algebra_->empty(algebra_->operand_dtype(), {count, width});
  std::tie(terms.rows, terms.weights) = std::pair(samples.rows, samples.weights);
  ArrayView used = slice(room.view, 0, count);
  algebra_->mix(terms, used);
  return used;
}

ArrayView Statistics::add_to_hessian(const Samples& samples) {
  ArrayView x = staged(staged_x_, samples, {samples.x}, columns_);
  algebra_->add_product(x, x, column_slice(augmented_.view, 0, columns_), 1, true);
  count_ += x.shape[0];
  return x;
}

void Statistics::add(const Samples& samples) { add_to_hessian(samples); }

void Statistics::add_with_exact_x(const Samples& samples, const ArrayView& exact_x, int half) {
  Array& sum = input_drifts_.at(half);
  if (!sum.memory) sum = algebra_->zeros(columns_, columns_);
  const ArrayView x = add_to_hessian(samples);
  algebra_->add_product(staged(staged_drift_, samples, {exact_x, 1, samples.x, -1}, columns_), x, sum.view);
}

void Statistics::add_with_results(const Samples& samples, const ArrayView& exact_y, const ArrayView& y, int half) {
  const ArrayView x = add_to_hessian(samples);
  algebra_->add_product(x, staged(staged_drift_, samples, {exact_y, 1, y, -1}, outputs_), drift(half));
}

// This makes any Hessian well conditioned. One from fewer samples than columns, as a rare expert's is, ends nearly
// diagonal.
bool Statistics::damp() {
  ArrayView diagonal = column_slice(augmented_.view, 0, 1);
  ++diagonal.strides[0];
  const Array dense = algebra_->empty(DType::float32, {columns_, 1});
  algebra_->mix({diagonal}, dense.view);
  std::vector<float> entries = algebra_->downloaded(dense.view);
  const double mean = total_of(entries) / static_cast<double>(columns_);
  if (!(mean < 1e30)) throw value_error("its inputs are not finite, so the float model itself overflows");
  if (mean < 1e-20) return false;
  const double doubt = 1 + static_cast<double>(columns_) / static_cast<double>(count_);
  for (float& entry : entries) entry += static_cast<float>(doubt * (own_damping * entry + mean_damping * mean));
  algebra_->upload(entries.data(), dense.view);
  algebra_->mix({dense.view}, diagonal);
  return true;
}

// Much of what a regression on so many columns finds is chance, and would add to the error of each later layer. So it
// shrinks by as much as the two halves of the text disagree.
ArrayView Statistics::trusted_drift() {
  const auto dot = [&](int a, int b) { return total_of(algebra_->row_dots(drift(a), drift(b))); };
  const double shared = dot(0, 1);
  const double trust = shared > 0 ? std::min(4 * shared / (dot(0, 0) + 2 * shared + dot(1, 1)), 1.0) : 0;
  if (!std::isfinite(shared)) throw value_error("its results are not finite, so the float model itself overflows");
  algebra_->mix({drift(0), trust, drift(1), trust}, drift(0));
  return drift(0);
}

std::optional<Factor> Statistics::factor(const ArrayView& weights) {
  if (!damp()) return std::nullopt;
  for (const int half : {0, 1}) {
    if (const Array& sum = input_drifts_.at(half); sum.memory) algebra_->add_product(sum.view, weights, drift(half));
  }
  const Array pivots = algebra_->cholesky(augmented_.view);
  return Factor{{column_slice(augmented_.view, 0, columns_), augmented_.memory},
                pivots,
                has_drift() ? std::optional(trusted_drift()) : std::nullopt};
}

}  // namespace bitlathe::calibration
