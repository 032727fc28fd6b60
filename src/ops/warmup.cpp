#include "ops/warmup.hpp"

#include <algorithm>
#include <set>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/moe/experts.hpp"

namespace bitlathe {
namespace {

// One bit for each way in which a call can need another kernel.
enum Variant : std::uint8_t { biased = 1, strided = 2, scaled = 4, long_ids = 8, float32_factors = 16 };

// Arrays that lie apart, at addresses which nothing reads.
class Placeholders {
 public:
  explicit Placeholders(const PackedWeight& weight) : memory_(weight.facts.memory) {}

  ArrayView operator()(DType dtype, const Shape& shape, bool is_strided = false) {
    ArrayView array = addresses_.workspace(dtype, shape);
    array.device = memory_;
    if (is_strided) array.strides.back() = 0;
    return array;
  }

 private:
  std::string memory_;
  LaunchList addresses_;
};

bool has_epilogue(const WarmupOptions& options) {
  return options.residual || options.gated || !options.activation.empty();
}

// An x in terms has two or three rows for each of its own.
std::set<std::int64_t> row_counts(std::int64_t max_m) {
  std::set<std::int64_t> counts{max_m};
  for (const std::int64_t m : sizes_with_own_kernels(3 * std::min<std::int64_t>(max_m, 1 << 20)))
    counts.insert({m, m / 2, m / 3});
  std::erase_if(counts, [&](std::int64_t m) { return m < 1 || m > std::min<std::int64_t>(max_m, 1 << last_segment); });
  return counts;
}

std::set<std::int64_t> pair_counts(const PackedWeight& weight, std::int64_t most, DType x, bool is_rounded) {
  const int terms = is_rounded ? 1 : terms_of_x(weight.scheme.format, x);
  std::set<std::int64_t> counts;
  std::set<std::pair<ExpertsLoad, int>> loads;
  for (std::int64_t pairs = 1; pairs <= std::min(most, most_planned_pairs); ++pairs) {
    if (loads.emplace(ExpertsLoad(weight, pairs * terms, terms > 1 || is_rounded), segment_of(pairs)).second)
      counts.insert(pairs);
  }
  return counts;
}

LaunchList matmul_of(const Weight& w, std::int64_t m, DType x, int variant, const WarmupOptions& options,
                     const PlanChooser& choose) {
  const PackedWeight& weight = w.packed();
  const bool adds = (variant & (biased | scaled)) != 0 || has_epilogue(options);
  const DType y = options.out_dtype.value_or(result_dtype(x, weight.scheme, adds));
  if (((variant & scaled) != 0 && size_of(x) > 1) || (adds && y == DType::int32)) return {};
  Placeholders array(weight);
  MatmulOptions call{.activations = options.activations,
                     .batch_invariant = options.batch_invariant,
                     .activation = options.activation,
                     .gated = options.gated};
  const Shape shape{m, weight.rows() / (options.gated ? 2 : 1)};
  if (options.residual) call.residual = array(y, shape);
  if ((variant & biased) != 0) call.bias = array(y, {weight.rows()});
  if ((variant & scaled) != 0) call.x_scales = array(DType::float32, {m});
  return matmul_launches(array(x, {m, weight.scheme.columns}, (variant & strided) != 0), w, array(y, shape), call,
                         {choose});
}

LaunchList experts_of(const Weight& w, std::int64_t pairs, DType x, int variant, const WarmupOptions& options,
                      const PlanChooser& choose) {
  const PackedWeight& weight = w.packed();
  Placeholders array(weight);
  ExpertsOptions call{.activations = options.activations};
  if ((variant & biased) != 0) call.bias = array(x, {weight.shape[0], weight.rows()});
  if ((variant & scaled) != 0)
    call.routing_weights = array((variant & float32_factors) != 0 ? DType::float32 : x, {pairs, 1});
  const ArrayView rows = array(x, {pairs, weight.scheme.columns}, (variant & strided) != 0);
  LaunchList list = experts_launches(
      rows, w, array((variant & long_ids) != 0 ? DType::int64 : DType::int32, {pairs, 1}),
      array(x, call.routing_weights ? Shape{pairs, weight.rows()} : Shape{pairs, 1, weight.rows()}), call, {choose});
  if (weight.facts.target.family == Family::cuda) return list;
  add_matmul(list, {.weight = &weight,  // as the host will, once it has the ids
                    .xs = {rows},
                    .epilogues = {{array(DType::float32, {pairs, weight.rows()}), call.bias}},
                    .activations = options.activations,
                    .choose = choose});
  return list;
}

}  // namespace

Kernels kernels_for(const Weight& w, std::int64_t max_m, DType x, const WarmupOptions& options,
                    const PlanChooser& choose) {
  const PackedWeight& weight = w.packed();
  Kernels kernels = act_order_kernels(weight, x);
  if (weight.shape.size() == 2) {
    for (const std::int64_t m : row_counts(max_m)) {
      for (int variant = 0; variant < 2 * scaled; ++variant)
        kernels.merge(matmul_of(w, m, x, variant, options, choose).kernels());
    }
    return kernels;
  }
  if (options.batch_invariant || options.out_dtype || has_epilogue(options))
    throw value_error("this weight is a stack of experts, so the only option is activations");
  const std::int64_t most_pairs = std::min(max_m, most_planned_pairs) * std::min<std::int64_t>(weight.shape[0], 16);
  const bool on_cuda = weight.facts.target.family == Family::cuda;
  for (const std::int64_t pairs :
       on_cuda ? pair_counts(weight, most_pairs, x, options.activations.has_value()) : row_counts(most_pairs)) {
    for (int variant = 0; variant < 2 * float32_factors; ++variant)
      kernels.merge(experts_of(w, pairs, x, variant, options, choose).kernels());
  }
  return kernels;
}

void warmup(const Weight& w, std::int64_t max_m, std::span<const DType> dtypes, const WarmupOptions& options) {
  if (max_m < 0) throw value_error("max_m is {} but cannot be negative", max_m);
  const PackedWeight& weight = w.packed();
  const auto described =
      std::make_shared<PackedWeight>(weight.shape, weight.scheme, weight.facts);  // which never moves
  described->magnitudes = weight.magnitudes;
  described->device = weight.device;
  Kernels kernels;
  for (const DType dtype : dtypes) kernels.merge(kernels_for(Weight(described), max_m, dtype, options));
  load_all(*weight.device, kernels);
}

}  // namespace bitlathe
