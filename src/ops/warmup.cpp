#include <algorithm>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "support/error.hpp"

namespace bitlathe {

// Runs what a model will, on zeros: that leaves both the kernels and the pool's memory in place.
void warmup(const Weight& w, std::int64_t max_m, std::span<const DType> dtypes) {
  if (max_m < 0) throw value_error("max_m is {} but cannot be negative", max_m);
  const PackedWeight& weight = w.packed();
  Device& device = *weight.device;
  const std::int64_t enough = std::min<std::int64_t>(max_m, device.facts.memory == "cpu" ? 2 : 1 << last_segment);
  std::vector<std::int64_t> sizes;
  for (std::int64_t m = 1; m < 2 * enough; m *= 2) sizes.push_back(std::min(m, enough));
  const std::vector<float> zeros(weight.scheme.columns + weight.rows());
  const Array source = new_array(device, DType::float32, {std::ssize(zeros)});
  device.upload(source.view.data, zeros.data(), std::ssize(zeros) * 4, nullptr);
  for (const DType dtype : dtypes) {
    const ArrayView bias = view_on(device, source.view.data, dtype, {weight.rows()});
    cpu::parallel_for(2 * std::ssize(sizes), [&](std::int64_t task) {
      const std::int64_t m = sizes[task / 2];
      const ArrayView x{source.view.data, dtype, {m, weight.scheme.columns}, {0, 1}, device.facts.memory};
      const Array y = scratch_array(device, dtype, {m, weight.rows()}, nullptr);
      matmul(x, w, y.view, {.bias = task % 2 == 0 ? std::nullopt : std::optional(bias)});
      device.synchronize(nullptr);
    });
  }
}

}  // namespace bitlathe
