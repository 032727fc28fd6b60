#include "ops/matmul/gpu_operands.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "base/types/dtype.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t few_to_gather = 1 << 17;  // elements. A block for each row would leave most of the card idle
constexpr std::array<std::int64_t, 4> row_lengths{2048, 8192, 16384, 32768};  // that a block has room for, three times

Request shared_gather_request(DType x, std::int64_t longest) {
  return {"matmul.staging", "gather_in_shared", {{"x.dtype", x}, {"staged.dtype", x}, {"longest", longest}}};
}

// How many of its blocks fit on a multiprocessor. That may be none.
std::int64_t resident_gathers(const Target& target, std::int64_t longest) {
  return target.shared_limit / (6 * longest + 1280);
}

bool gathers_in_shared(const PackedWeight& weight, DType x) {
  return weight.facts.target.has("sm_80") && size_of(x) == 2 && terms_of_x(weight.scheme.format, x) == 1;
}

// A card that is absent is taken for an H100, an RTX 5090, a B200, an RTX 4090 or 3090, or an A100.
double peak_bandwidth(const Device::Facts& facts) {
  if (facts.bandwidth > 0) return facts.bandwidth;
  const std::map<std::string_view, double> usual{{"cuda:sm_90", 3.35e12},
                                                 {"cuda:sm_120", 1.79e12},
                                                 {"cuda:sm_100", 8e12},
                                                 {"cuda:sm_89", 1.01e12},
                                                 {"cuda:sm_86", 0.94e12}};
  return usual.contains(facts.target.name) ? usual.at(facts.target.name) : 1.94e12;
}

}  // namespace

bool is_chunked(const ArrayView& matrix) {
  const int chunk = 16 / size_of(matrix.dtype);
  const bool rows_fit =
      matrix.shape[0] == 1 || (matrix.strides[0] % chunk == 0 && matrix.strides[0] >= matrix.shape[1]);
  return rows_fit && matrix.shape[1] % chunk == 0 && matrix.strides[1] == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
}

bool fits_float16(const Format& format) {
  if (format.kind == Format::Kind::table) return format.reach() >= 0x1p-4F && format.reach() <= 0x1.ffcp15F;
  return format.highest <= 0x1.ffcp15F;
}

int terms_of_x(const Format& format, DType x) {
  if (x == DType::float32) return float32_terms;
  return x == DType::float16 && !fits_float16(format) ? 2 : 1;
}

int terms_of_weights(const Format& format) {
  if (format.kind == Format::Kind::wide) return format.wide_dtype() == DType::float16 ? 2 : 1;
  const auto fits_bfloat16 = [](float value) { return (std::bit_cast<std::uint32_t>(value) & 0xFFFFU) == 0; };
  return format.kind != Format::Kind::table || std::ranges::all_of(format.values, fits_bfloat16) ? 1 : float32_terms;
}

Request gather_request(DType x, DType staged, bool infinity_last) {
  return {"matmul.staging", "gather", {{"x.dtype", x}, {"staged.dtype", staged}, {"infinity_last", infinity_last}}};
}

ArrayView staged(LaunchList& list, const PackedWeight& weight, std::span<const ArrayView> xs, int terms,
                 bool infinity_last) {
  const std::int64_t tokens = std::ssize(xs) * xs[0].shape[0];
  const DType dtype = terms > 1 ? DType::bfloat16 : xs[0].dtype;
  const std::int64_t columns = weight.packing.columns();
  const ArrayView copy = list.workspace(dtype, {tokens, terms, columns});
  for (std::int64_t first = 0; const ArrayView& x : xs) {
    const ArrayView part = slice(copy, first, x.shape[0]);
    const Argument order(weight.columns, true);
    const auto* longest = std::ranges::lower_bound(row_lengths, columns);
    const std::int64_t resident = longest != row_lengths.end() ? resident_gathers(weight.facts.target, *longest) : 0;
    if (weight.packing.reordered && gathers_in_shared(weight, x.dtype) && x.shape[0] >= 32 &&
        x.shape[0] * columns > few_to_gather && is_chunked(x) && resident > 0) {
      list.add(weight.kernel(shared_gather_request, dtype, *longest), x, order, reshaped(part, {x.shape[0], columns}),
               std::min(x.shape[0], resident * weight.facts.processors));
    } else {
      list.add(weight.kernel(gather_request, x.dtype, dtype, infinity_last), x, order, part);
    }
    first += x.shape[0];
  }
  return reshaped(copy, {tokens * terms, columns});
}

Kernels act_order_kernels(const PackedWeight& weight, DType x) {
  if (!gathers_in_shared(weight, x)) return {};
  Kernels kernels;
  for (const std::int64_t longest : row_lengths) {
    if (resident_gathers(weight.facts.target, longest) > 0)
      kernels.insert(weight.kernel(shared_gather_request, x, longest));
  }
  return kernels;
}

void add_parts(LaunchList& list, const PackedWeight& weight, const ArrayView& parts, const Epilogue& epilogue) {
  list.add(weight.kernel(add_parts_request, epilogue.form()), parts, epilogue.fields(weight.scheme.columns));
}

void add_ring_arguments(Launch& launch, const PackedWeight& weight, DType x) {
  launch.arguments.emplace_back(weight.magnitudes.boost(weight.scheme.format, x).value_or(1));
  launch.arguments.emplace_back(std::int64_t{weight.facts.processors});
}

GpuProblem gpu_problem(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant) {
  const Scheme& scheme = weight.scheme;
  const Device::Facts& facts = weight.facts;
  const bool may_round = size_of(x) == 1 || (size_of(y) == 2 && weight.magnitudes.boost(scheme.format, x).has_value());
  const bool heavy = scheme.format.kind == Format::Kind::table || !weight.magnitudes.finite || is_shifted(scheme) ||
                     has_early_global_scale(scheme) ||
                     (scheme.tables[zero_table] && weight.packing.span == min_group_size);
  return {.packing = &weight.packing,
          .rows = weight.rows(),
          .segment = segment_of(tokens),
          .target = &facts.target,
          .processors = facts.processors,
          .bandwidth = 0.9e-6 * peak_bandwidth(facts),
          .batch_invariant = batch_invariant,
          .may_add_split_k_pass = !batch_invariant && y != DType::int32 && weight.shape.size() == 2,
          .may_round_weights = may_round,
          .heavy = heavy,
          .shifted = is_shifted(scheme),
          .looks_up = decoder_of(scheme.format, weight.magnitudes.finite, x) == "table",
          .x = x,
          .is_stack = weight.shape.size() == 3};
}

}  // namespace bitlathe
