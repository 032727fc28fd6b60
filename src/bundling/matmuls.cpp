#include "bundling/matmuls.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/checkpoint.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::bundle {
namespace {

std::vector<DType> dtypes_of(const Order& order) {
  return order.dtypes.empty() ? std::vector{DType::float16, DType::bfloat16} : order.dtypes;
}

// With and without a bias, and for an x that must be copied first.
void rehearse_calls(const Weight& w, std::int64_t m, DType dtype, const Order& order) {
  const PackedWeight& weight = w.packed();
  Device& device = *weight.device;
  const Array x = new_array(device, dtype, {m, weight.scheme.columns});
  ArrayView repeated = x.view;
  repeated.strides = {0, 0};
  for (const bool has_bias : {false, true}) {
    const DType y_dtype = order.calls.out_dtype.value_or(result_dtype(dtype, weight.scheme, has_bias));
    const Array y = new_array(device, y_dtype, {m, weight.rows()});
    const Array bias = new_array(device, y_dtype, {weight.rows()});
    const MatmulOptions options{.bias = has_bias ? std::optional(bias.view) : std::nullopt,
                                .activations = order.calls.activations,
                                .batch_invariant = order.calls.batch_invariant};
    for (const ArrayView& given : {x.view, repeated}) matmul(given, w, y.view, options);
  }
}

void rehearse(const Weight& w, const std::vector<DType>& dtypes, const Order& order) {
  const PackedWeight& weight = w.packed();
  Device& device = *weight.device;
  if (device.facts.target.family == Family::cpu) return;
  for (const char* name : {"pack", "unpack"}) device.executable(packing_request(name, weight.scheme.format.bits));
  device.executable(gpu_dequantize_request(weight.scheme, weight.packing, DType::float32));
  if (weight.shape.size() == 3) return warn("the kernels for a mixture of experts are not bundled");
  // A float32 x has three rows for each of its own.
  std::vector<std::int64_t> sizes;
  for (const std::int64_t m : sizes_with_own_kernels(3 * order.max_m)) sizes.insert(sizes.end(), {m, m / 3});
  sizes.push_back(order.max_m);
  std::erase_if(sizes, [&](std::int64_t m) { return m < 1 || m > order.max_m; });
  for (const DType dtype : dtypes) {
    device.executable(gpu_dequantize_request(weight.scheme, weight.packing, dtype));
    cpu::parallel_for(std::ssize(sizes), [&](std::int64_t i) { rehearse_calls(w, sizes[i], dtype, order); });
  }
}

// One row tells the scheme, and magnitudes that are as ordinary as a model's.
Weight stand_in(Device& device, const std::string& format, const Shape& shape, DType source, const Order& order) {
  make_scheme(format_named(format), shape, order.group_size);
  const Array row = host_array(source, {1, shape[1]});
  for (std::int64_t k = 0; k < shape[1]; ++k)
    store_number(static_cast<std::byte*>(row.view.data) + k * size_of(source), source, std::sin(k + 1) / 16);
  const Weight small = quantize(row.view, format, order.group_size);
  const auto weight = std::make_shared<PackedWeight>(shape, small.packed().scheme, device);
  weight->magnitudes = small.packed().magnitudes;
  return Weight(weight);
}

}  // namespace

// Rounding bfloat16 gives scales of that type.
void rehearse_format(Device& device, const std::string& format, const Shape& shape, const Order& order) {
  const std::vector<DType> dtypes = dtypes_of(order);
  rehearse(stand_in(device, format, shape, DType::float32, order), dtypes, order);
  if (std::ranges::count(dtypes, DType::bfloat16) > 0)
    rehearse(stand_in(device, format, shape, DType::bfloat16, order), {DType::bfloat16}, order);
}

void rehearse_checkpoint(Device& device, const std::filesystem::path& path, const Order& order) {
  std::set<std::string> kinds;
  for (const auto& [name, entry] : checkpoints::open_checkpoint(path, checkpoints::Audit(order.ignore)).entries) {
    if (!entry.open) continue;
    const WeightSource source = describe_weight(name, entry);
    const Packing packing(source.scheme, device.facts.target);
    const std::string kind = gpu_dequantize_request(source.scheme, packing, DType::float32).key();
    if (kinds.insert(text("{} {} {} {}", source.scheme.format.name, kind, bracketed(source.shape), packing.reordered))
            .second)
      rehearse(packed_on(device, open_weight(name, entry)), dtypes_of(order), order);
  }
  if (kinds.empty()) throw value_error("'{}' has no quantized layers; `bitlathe quantize` makes them", path.string());
}

}  // namespace bitlathe::bundle
