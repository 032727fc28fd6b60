#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

using Kind = Format::Kind;

constexpr std::int64_t max_tokens = 1 << 28;
constexpr std::int64_t largest_parts = 128 << 20;  // bytes of workspace for the products of terms

// Whether the tensor cores take these levels, and can hold each weight's level - zero as one of them.
bool multiplies_natively(const PackedWeight& weight, Activations levels) {
  const Format& format = weight.scheme.format;
  const Target& target = weight.facts.target;
  const int signed_bits = format.bits + (format.bias > 0 && !weight.scheme.tables[zero_table] ? 0 : 1);
  const bool is_integer = format.kind == Kind::integer;
  if (!target.has("sm_80") || is_shifted(weight.scheme) || weight.packing.span < weight.packing.tile_columns)
    return false;
  if (levels == Activations::int8) return is_integer && signed_bits <= 8;
  if (levels == Activations::int4) return is_integer && signed_bits <= 4 && !target.has("sm_90");
  const bool is_small_float = format.kind == Kind::floating && weight.magnitudes.finite && format.exponent_bits <= 4 &&
                              format.bits - format.exponent_bits <= 4;
  return target.has("sm_90a") && (is_integer ? format.bits <= 4 : is_small_float);
}

// Levels stay narrow where that is faster, two int4 to a uint8. Otherwise they become 16-bit floats, which hold them
// exactly. A tile's sum of e4m3 products has 14 bits, which is too few for a float32 result.
DType dtype_for_levels(const MatmulCall& call, Activations levels) {
  const PackedWeight& weight = *call.weight;
  const DType y = call.ys[0].dtype;
  const bool compute_bound = std::ranges::all_of(call.ys, [](const ArrayView& rows) { return rows.shape[0] > 64; });
  if (compute_bound && !call.batch_invariant && (y != DType::int32 || weight.packing.has_short_sums())) {
    if (levels == Activations::int4 && multiplies_natively(weight, levels)) return DType::uint8;
    if (levels != Activations::e4m3 && multiplies_natively(weight, Activations::int8)) return DType::int8;
    if (levels == Activations::e4m3 && size_of(y) == 2 && multiplies_natively(weight, levels)) return DType::e4m3;
  }
  return fits_float16(weight.scheme.format) ? DType::float16 : DType::bfloat16;
}

Request rounding_request(DType x, DType staged, Activations levels, bool chunked, std::optional<DType> given_scales) {
  return {"quant.round_activations",
          "quantize",
          {{"x.dtype", x},
           {"staged.dtype", staged},
           {"limit", std::array{127, 448, 7}.at(static_cast<int>(levels))},
           {"chunked", chunked},
           optional_tensor("given_scales", given_scales)}};
}

// The levels [tokens, packed columns], and their scales.
std::pair<ArrayView, ArrayView> quantized(LaunchList& list, const MatmulCall& call, Activations levels) {
  const PackedWeight& weight = *call.weight;
  const DType dtype = dtype_for_levels(call, levels);
  const std::int64_t columns = weight.columns.shape[0] / (dtype == DType::uint8 ? 2 : 1);
  const ArrayView staged = list.workspace(dtype, {call.tokens(), columns});
  const ArrayView scales = list.workspace(DType::float32, {call.tokens()});
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    const bool chunked = is_chunked(x) && !weight.packing.reordered;
    const std::optional<ArrayView> given =
        call.x_scales ? std::optional(slice(*call.x_scales, first, x.shape[0])) : std::nullopt;
    list.add(weight.kernel(rounding_request, x.dtype, dtype, levels, chunked, dtype_of(given)), x, given,
             weight.columns, slice(staged, first, x.shape[0]), slice(scales, first, x.shape[0]));
    first += x.shape[0];
  }
  return {staged, scales};
}

Request planned_request(const PackedWeight& weight, const GpuPlan& plan, const GpuOperands& operands) {
  return gpu_matmul_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands);
}

PlanQuestion question_of(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands, bool invariant) {
  const auto plans = [=, &weight](const Target& target, std::optional<GpuPlan> tuned, bool in_order) {
    GpuProblem problem = gpu_problem(weight, tokens, operands.x, operands.y, invariant || in_order);
    problem.target = &target;
    return ranked_plans(problem, tokens, tuned);
  };
  const auto requests = [=, &weight](const GpuPlan& plan) {
    std::vector all{planned_request(weight, plan, operands)};
    if (plan.has_split_k_pass()) all.push_back(add_terms_request(operands));
    return all;
  };
  return {problem_key(weight, segment_of(tokens)),
          text("{} {}{}", name_of(operands.x), name_of(operands.y), invariant ? " invariant" : ""), tokens, plans,
          requests};
}

GpuPlan chosen_plan(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands, bool invariant) {
  return plan_at_hand(*weight.device, question_of(weight, tokens, operands, invariant));
}

void multiply(LaunchList& list, const MatmulCall& call, const ArrayView& x, const std::optional<ArrayView>& x_scales,
              const std::optional<ArrayView>& bias, const ArrayView& y, std::optional<int> term) {
  const PackedWeight& weight = *call.weight;
  const GpuOperands operands{x.dtype, dtype_of(bias),      y.dtype, size_of(y.dtype) == 2 && is_chunked(y),
                             term,    x_scales.has_value()};
  const std::int64_t tokens = largest_with_same_plans(y.shape[0]);
  const GpuPlan plan = call.choose ? call.choose(question_of(weight, tokens, operands, call.batch_invariant))
                                   : weight.cached(chosen_plan, tokens, operands, call.batch_invariant);
  const bool in_parts = plan.has_split_k_pass();
  const ArrayView target = in_parts ? list.workspace(DType::float32, {plan.split * y.shape[0], y.shape[1]}) : y;
  Launch& launch =
      list.add(weight.kernel(planned_request, plan, operands), x, weight.fields(weight.expert(call.expert)), x_scales,
               in_parts ? std::nullopt : bias, Argument::output(target));
  if (plan.has_ring()) add_ring_arguments(launch, weight, x.dtype);
  if (!in_parts) return;
  list.add(weight.kernel(add_terms_request, operands), reshaped(target, {plan.split, y.shape[0], 1, y.shape[1]}), bias,
           Argument::output(y));
}

// As many tokens at a time as the workspace allows.
void multiply_terms(LaunchList& list, const MatmulCall& call, const ArrayView& x, const ArrayView& y) {
  const std::int64_t terms = x.shape[0] / y.shape[0];
  const std::int64_t rows = y.shape[1];
  const int passes = terms_of_weights(call.weight->scheme.format);
  const std::int64_t most = std::max<std::int64_t>(largest_parts / (4 * terms * passes * rows), 16);
  const ArrayView room = list.workspace(DType::float32, {passes * std::min(most, y.shape[0]) * terms * rows});
  for (std::int64_t first = 0; first < y.shape[0]; first += most) {
    const std::int64_t count = std::min(most, y.shape[0] - first);
    const ArrayView parts = reshaped(room, {passes, count, terms, rows});
    for (int pass = 0; pass < passes; ++pass) {
      multiply(list, call, slice(x, first * terms, count * terms), std::nullopt, std::nullopt,
               reshaped(slice(parts, pass, 1), {count * terms, rows}), passes > 1 ? std::optional(pass) : std::nullopt);
    }
    add_terms(list, call, parts, slice(y, first, count));
  }
}

}  // namespace

std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y,
                               bool batch_invariant) {
  const GpuProblem problem = gpu_problem(weight, tokens, x, y, batch_invariant);
  return ranked_plans(problem, tokens, tuned_plan(tuning_key(weight.facts, problem_key(weight, problem.segment))));
}

void add_gpu_matmul(LaunchList& list, const MatmulCall& call) {
  if (call.tokens() > max_tokens)
    throw value_error("x has {} rows, but a GPU takes at most {}", call.tokens(), max_tokens);
  if (size_of(call.xs[0].dtype) == 1 || call.activations) {
    const Activations own_kind = call.xs[0].dtype == DType::int8 ? Activations::int8 : Activations::e4m3;
    const auto [levels, scales] = quantized(list, call, call.activations.value_or(own_kind));
    for (std::int64_t first = 0; const ArrayView& y : call.ys) {
      const std::optional<ArrayView> own =
          y.dtype == DType::int32 ? std::nullopt : std::optional(slice(scales, first, y.shape[0]));
      multiply(list, call, slice(levels, first, y.shape[0]), own, call.bias, y, std::nullopt);
      first += y.shape[0];
    }
    return;
  }
  const int terms = terms_of_x(call.weight->scheme.format, call.xs[0].dtype);
  const bool is_whole =
      call.weight->facts.target.family == Family::cuda || call.xs[0].shape[1] == call.weight->columns.shape[0];
  const bool in_place = is_whole && terms == 1 && call.xs.size() == 1 && !call.overlapping &&
                        !call.weight->packing.reordered && is_chunked(call.xs[0]);
  const ArrayView x = in_place ? call.xs[0] : staged(list, *call.weight, call.xs, terms);
  for (std::int64_t first = 0; const ArrayView& y : call.ys) {
    const ArrayView rows = slice(x, first * terms, y.shape[0] * terms);
    terms > 1 ? multiply_terms(list, call, rows, y)
              : multiply(list, call, rows, std::nullopt, call.bias, y, std::nullopt);
    first += y.shape[0];
  }
}

}  // namespace bitlathe
