// Dense matrices on a device. kernels/calibration has the kernels.
#pragma once

#include <map>
#include <span>

#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"
#include "runtime/launch.hpp"

namespace bitlathe::calibration {

// Cholesky's factorization and the rounding take so many columns at once. Matrices are padded to a multiple of it.
inline constexpr std::int64_t panel = 32;

// weights[:, None] * (alpha * a + beta * b)[rows]. What is absent is left out, and beyond `a` and `b` it is 0.
struct Mix {
  std::optional<ArrayView> a = {};
  double alpha = 1;
  std::optional<ArrayView> b = {};
  double beta = 1;
  std::optional<ArrayView> rows = {};
  std::optional<ArrayView> weights = {};
};

// All its work is queued on one stream. What it gives to the host is complete.
class Algebra {
 public:
  explicit Algebra(Device& device) : device_(&device), stream_(device.thread_stream()) {}

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] bool is_on_cpu() const { return device_->facts.target.family == Family::cpu; }
  [[nodiscard]] DType operand_dtype() const;  // in which long products are quickest

  [[nodiscard]] Array empty(DType dtype, const Shape& shape) const;  // it lasts until the work queued on it is done
  Array zeros(std::int64_t rows, std::int64_t columns);
  [[nodiscard]] Array copy_of(const ArrayView& dense) const;
  void copy(const ArrayView& dense, const ArrayView& target) const;
  void upload(const void* values, const ArrayView& target) const;
  [[nodiscard]] Array uploaded(std::span<const float> values) const;
  [[nodiscard]] Array uploaded(std::span<const std::int32_t> values) const;

  template <typename Number = float>
  [[nodiscard]] std::vector<Number> downloaded(const ArrayView& dense) const {
    std::vector<Number> values(element_count(dense.shape));
    device_->download(values.data(), dense.data, bytes_of(dense), stream_);
    return values;
  }

  void mix(const Mix& terms, const ArrayView& out);
  std::vector<float> row_dots(const ArrayView& a, const ArrayView& b);
  std::vector<float> divergences(const ArrayView& reference_logits, const ArrayView& logits);  // KL, of each row

  // c += factor * a.T @ b. With `upper`, what lies below c's diagonal may be left out.
  void add_product(const ArrayView& a, const ArrayView& b, const ArrayView& c, double factor = 1, bool upper = false);

  // Takes the upper triangle of [H, B], where H = L @ L.T. Leaves L below the diagonal and in the result, which is its
  // diagonal; and inverse(L) @ B in place of B.
  Array cholesky(const ArrayView& matrix);

  template <typename... Given>
  void launch(Request request, Given&&... given) {
    LaunchList list;
    list.add(kernel(std::move(request)), std::forward<Given>(given)...);
    run(std::move(list));
  }
  void run(LaunchList list) const { bound_to(*device_, std::move(list))(stream_); }
  void finish() const { device_->synchronize(stream_); }

 private:
  std::shared_ptr<const LazyKernel> kernel(Request request);
  void factor_rows(const ArrayView& matrix, const ArrayView& pivots, std::int64_t count);

  Device* device_;
  Stream stream_;
  std::map<std::string, std::shared_ptr<const LazyKernel>> kernels_;
};

double total_of(std::span<const float> numbers);

// `rows` by `columns` entries of a matrix, from a corner on.
ArrayView window(const ArrayView& matrix, std::int64_t row, std::int64_t rows, std::int64_t column,
                 std::int64_t columns);

}  // namespace bitlathe::calibration
