#include <algorithm>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "support/error.hpp"

namespace bitlathe {

// Runs what a model will, on any numbers: that leaves both the kernels and the pool's memory in place.
void warmup(const Weight& w, std::int64_t max_m, std::span<const DType> dtypes, std::optional<Activations> activations,
            bool batch_invariant) {
  if (max_m < 0) throw value_error("max_m is {} but cannot be negative", max_m);
  const PackedWeight& weight = w.packed();
  Device& device = *weight.device;
  const std::vector<std::int64_t> sizes =
      sizes_with_own_kernels(device.facts.memory == "cpu" ? std::min<std::int64_t>(max_m, 2) : max_m);
  const std::vector<float> zeros(weight.rows());
  const Array source = new_array(device, DType::float32, {std::ssize(zeros)});
  device.upload(source.view.data, zeros.data(), std::ssize(zeros) * 4, nullptr);
  for (const DType dtype : dtypes) {
    const ArrayView bias = view_on(device, source.view.data, dtype, {weight.rows()});
    cpu::parallel_for(2 * std::ssize(sizes), [&](std::int64_t task) {
      const std::int64_t m = sizes[task / 2];
      const bool plain = task % 2 == 0;  // the other call has a bias, and an x that must be staged
      const Shape shape{m, weight.scheme.columns};
      const Array x = plain && device.facts.memory != "cpu"
                          ? scratch_array(device, dtype, shape, nullptr)
                          : Array{{source.view.data, dtype, shape, {0, 0}, device.facts.memory}, nullptr};
      const Array y = scratch_array(device, dtype, {m, weight.rows()}, nullptr);
      matmul(x.view, w, y.view,
             {.bias = plain ? std::nullopt : std::optional(bias),
              .activations = activations,
              .batch_invariant = batch_invariant});
      device.synchronize(nullptr);
    });
  }
}

}  // namespace bitlathe
