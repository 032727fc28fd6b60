#include "bundling/matmuls.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/checkpoint.hpp"
#include "ops/warmup.hpp"
#include "weights/decoding.hpp"

namespace bitlathe::bundle {
namespace {

std::vector<DType> dtypes_of(const Order& order) {
  return order.dtypes.empty() ? std::vector{DType::float16, DType::bfloat16} : order.dtypes;
}

// For all rows, and as an embedding.
void add_decoding(TargetKernels& kernels, const PackedWeight& weight, DType out) {
  for (const std::optional<DType> ids : {std::optional<DType>(), {DType::int32}, {DType::int64}})
    kernels.add(dequantize_request_for(weight, out, ids));
}

void add_weight(TargetKernels& kernels, const Weight& w, const std::vector<DType>& dtypes, const Order& order) {
  const PackedWeight& weight = w.packed();
  if (weight.facts.target.family == Family::cpu) return;
  kernels.add(packing_kernels(weight));
  add_decoding(kernels, weight, DType::float32);
  for (const DType dtype : dtypes) {
    if (size_of(dtype) == 1 && weight.shape.size() == 3) continue;  // experts take no such x
    if (size_of(dtype) > 1) add_decoding(kernels, weight, dtype);
    WarmupOptions calls = order.calls;
    if (weight.shape.size() == 3)
      calls = {.activations = weight.facts.target.family == Family::cuda ? std::nullopt : calls.activations};
    kernels.add(kernels_for(w, order.max_m, dtype, calls, kernels.chooser()));
  }
}

// One row tells the scheme, and magnitudes that are as ordinary as a model's.
Weight stand_in(const Device::Facts& facts, const std::string& format, const Shape& shape, DType source,
                const Order& order) {
  make_scheme(format_named(format), shape, order.group_size);
  const Array row = host_array(source, {1, shape.back()});
  for (std::int64_t k = 0; k < shape.back(); ++k)
    store_number(static_cast<std::byte*>(row.view.data) + k * size_of(source), source, std::sin(k + 1) / 16);
  return described_for(facts, source_of(quantize(row.view, format, order.group_size)), shape);
}

}  // namespace

// Rounding bfloat16 gives scales of that type.
void add_format(TargetKernels& kernels, const std::string& format, const Shape& shape, const Order& order) {
  const std::vector<DType> dtypes = dtypes_of(order);
  add_weight(kernels, stand_in(kernels.facts, format, shape, DType::float32, order), dtypes, order);
  if (std::ranges::count(dtypes, DType::bfloat16) > 0)
    add_weight(kernels, stand_in(kernels.facts, format, shape, DType::bfloat16, order), {DType::bfloat16}, order);
}

bool add_checkpoint(TargetKernels& kernels, const std::filesystem::path& path, const Order& order) {
  std::set<std::string> kinds;
  for (const auto& [name, entry] : checkpoints::open_checkpoint(path, checkpoints::Audit(order.ignore)).entries) {
    if (!entry.open) continue;
    const WeightSource source = describe_weight(name, entry);
    const Packing packing(source.scheme, kernels.facts.target);
    const std::string kind = lang::to_string(scheme_constants(source.scheme, packing));
    if (kinds
            .insert(text("{} {} {} {} {}", source.scheme.format.name, source.scheme.has_global_scale, kind,
                         bracketed(source.shape), packing.reordered))
            .second)
      add_weight(kernels, described_for(kernels.facts, open_weight(name, entry), source.shape), dtypes_of(order),
                 order);
  }
  return !kinds.empty();
}

}  // namespace bitlathe::bundle
