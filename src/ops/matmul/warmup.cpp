#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/matmul.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe {

namespace {

// One bit for each way in which a call can need another kernel.
enum Variant : std::uint8_t { biased = 1, strided = 2, scaled = 4, variants = 8 };

// `zero` is repeated to make whatever need not be contiguous.
void rehearse(const Weight& w, std::int64_t m, DType dtype, int variant, const WarmupOptions& options, void* zero) {
  const PackedWeight& weight = w.packed();
  Device& device = *weight.device;
  const bool adds = (variant & (biased | scaled)) != 0;
  const DType y_dtype = options.out_dtype.value_or(result_dtype(dtype, weight.scheme, adds));
  if (((variant & scaled) != 0 && size_of(dtype) > 1) || (adds && y_dtype == DType::int32)) return;
  const auto repeated = [&](DType type, const Shape& shape) {
    return ArrayView{zero, type, shape, Shape(shape.size()), device.facts.memory};
  };
  const Shape shape{m, weight.scheme.columns};
  const bool is_dense = (variant & strided) == 0 && device.facts.memory != "cpu";
  const Array x = is_dense ? scratch_array(device, dtype, shape, nullptr) : Array{repeated(dtype, shape), nullptr};
  MatmulOptions call{.activations = options.activations, .batch_invariant = options.batch_invariant};
  if ((variant & biased) != 0) call.bias = repeated(y_dtype, {weight.rows()});
  if ((variant & scaled) != 0) call.x_scales = repeated(DType::float32, {m});
  matmul(x.view, w, scratch_array(device, y_dtype, {m, weight.rows()}, nullptr).view, call);
  device.synchronize(nullptr);
}

}  // namespace

// Runs what a model will, on any numbers: that leaves both the kernels and the pool's memory in place.
void warmup(const Weight& w, std::int64_t max_m, std::span<const DType> dtypes, const WarmupOptions& options) {
  if (max_m < 0) throw value_error("max_m is {} but cannot be negative", max_m);
  Device& device = *w.packed().device;
  const queue::Unrecorded at_once;
  const std::vector<std::int64_t> sizes =
      sizes_with_own_kernels(device.facts.memory == "cpu" ? std::min<std::int64_t>(max_m, 4) : max_m);
  const double zero = 0;
  const Buffer source = device.allocate(sizeof zero);
  device.upload(source.get(), &zero, sizeof zero, nullptr);
  for (const DType dtype : dtypes) {
    for (int variant = 0; variant < variants; ++variant)
      cpu::parallel_for(std::ssize(sizes),
                        [&](std::int64_t i) { rehearse(w, sizes[i], dtype, variant, options, source.get()); });
  }
}

}  // namespace bitlathe
