#include "calibration/algebra.hpp"

#include <numeric>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/requests.hpp"

namespace bitlathe::calibration {

double total_of(std::span<const float> numbers) { return std::accumulate(numbers.begin(), numbers.end(), 0.0); }

ArrayView window(const ArrayView& matrix, std::int64_t row, std::int64_t rows, std::int64_t column,
                 std::int64_t columns) {
  return column_slice(slice(matrix, row, rows), column, columns);
}

DType Algebra::operand_dtype() const { return device_->facts.target.has("warps") ? DType::bfloat16 : DType::float32; }

Array Algebra::empty(DType dtype, const Shape& shape) const {
  const std::int64_t size = std::max<std::int64_t>(element_count(shape) * size_of(dtype), 1);
  const Buffer memory = is_on_cpu() ? device_->allocate(size) : device_->scratch(size, stream_);
  return {view_on(*device_, memory.get(), dtype, shape), memory};
}

Array Algebra::zeros(std::int64_t rows, std::int64_t columns) {
  Array array = empty(DType::float32, {rows, columns});
  mix({}, array.view);
  return array;
}

Array Algebra::copy_of(const ArrayView& dense) const {
  Array array = empty(dense.dtype, dense.shape);
  copy(dense, array.view);
  return array;
}

void Algebra::copy(const ArrayView& dense, const ArrayView& target) const {
  if (bytes_of(dense) > 0) device_->queue_copy(target.data, dense.data, bytes_of(dense), stream_);
}

void Algebra::upload(const void* values, const ArrayView& target) const {
  if (bytes_of(target) > 0) device_->upload(target.data, values, bytes_of(target), stream_);
}

Array Algebra::uploaded(std::span<const float> values) const {
  Array array = empty(DType::float32, {std::ssize(values)});
  upload(values.data(), array.view);
  return array;
}

Array Algebra::uploaded(std::span<const std::int32_t> values) const {
  Array array = empty(DType::int32, {std::ssize(values)});
  upload(values.data(), array.view);
  return array;
}

std::shared_ptr<const LazyKernel> Algebra::kernel(Request request) {
  std::shared_ptr<const LazyKernel>& known = kernels_[request.key()];
  if (!known) known = lazy(std::move(request));
  return known;
}

void Algebra::mix(const Mix& terms, const ArrayView& out) {
  const DType first = dtype_of(terms.a).value_or(DType::float32);
  launch(mix_request(first, dtype_of(terms.b).value_or(first), out.dtype), terms.a, terms.b, terms.rows, terms.weights,
         terms.alpha, terms.beta, out);
}

std::vector<float> Algebra::row_dots(const ArrayView& a, const ArrayView& b) {
  const Array dots = empty(DType::float32, {a.shape[0]});
  launch(row_dots_request(), a, b, dots.view);
  return downloaded(dots.view);
}

std::vector<float> Algebra::divergences(const ArrayView& reference_logits, const ArrayView& logits) {
  const Array of_rows = empty(DType::float32, {logits.shape[0]});
  launch(divergences_request(), reference_logits, logits, of_rows.view);
  return downloaded(of_rows.view);
}

void Algebra::add_product(const ArrayView& a, const ArrayView& b, const ArrayView& c, double factor, bool upper) {
  launch(product_request(a.dtype, !is_on_cpu() && has_aligned_rows(a)), a, b, c, factor, std::int64_t{upper ? 1 : 0});
}

// Halving makes nearly all the work long products.
void Algebra::factor_rows(const ArrayView& matrix, const ArrayView& pivots, std::int64_t count) {
  if (count == panel) return launch(factor_panel_request(), matrix, pivots);
  const std::int64_t half = round_up(count / 2, panel);
  const std::int64_t width = matrix.shape[1] - half;
  const ArrayView rest = window(matrix, half, matrix.shape[0] - half, half, width);
  factor_rows(matrix, pivots, half);
  add_product(window(matrix, 0, half, half, count - half), window(matrix, 0, half, half, width),
              slice(rest, 0, count - half), -1, true);
  factor_rows(rest, slice(pivots, half, count - half), count - half);
}

Array Algebra::cholesky(const ArrayView& matrix) {
  Array pivots = empty(DType::float32, {matrix.shape[0]});
  factor_rows(matrix, pivots.view, matrix.shape[0]);
  return pivots;
}

}  // namespace bitlathe::calibration
