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

bool requantizes(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const bool is_rounded = size_of(call.epilogues[0].y.dtype) == 2 || call.in_precision_of_x;
  const bool is_fast_anyway = weight.packing.has_short_sums() && multiplies_natively(weight, Activations::int8);
  return call.activations && call.activations != Activations::e4m3 && is_rounded && !is_fast_anyway &&
         !call.batch_invariant && call.epilogues[0].tokens() > 64 && weight.int8_scales.shape[0] > 0 &&
         weight.magnitudes.finite && weight.magnitudes.boost(weight.scheme.format, DType::bfloat16);
}

// Levels stay narrow where that is faster, two int4 to a uint8. Otherwise they become 16-bit floats, which hold them
// exactly. A tile's sum of e4m3 products has 14 bits, which is too few for a float32 result.
DType dtype_for_levels(const MatmulCall& call, Activations levels) {
  const PackedWeight& weight = *call.weight;
  const DType y = call.epilogues[0].y.dtype;
  if (requantizes(call)) return DType::int8;
  const bool compute_bound = call.epilogues[0].tokens() > 64;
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
  const std::int64_t columns = weight.packing.columns() / (dtype == DType::uint8 ? 2 : 1);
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

PlanQuestion question_of(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands) {
  const bool invariant = operands.batch_invariant;
  const DType precision = operands.in_precision_of_x ? operands.x : operands.epilogue.y;
  const auto plans = [=, &weight](const Target& target, std::optional<GpuPlan> tuned, bool in_order) {
    GpuProblem problem = gpu_problem(weight, tokens, operands.x, precision, invariant || in_order);
    problem.target = &target;
    problem.follows_others = operands.in_precision_of_x;
    if (in_order && !invariant && !operands.requantized) problem.may_round_weights = false;  // to suit any magnitudes
    problem.may_gather = operands.may_gather && !in_order;
    problem.requantized = operands.requantized;
    problem.rounds_scales = rounds_scales(weight.scheme, operands);
    return ranked_plans(problem, tokens, tuned);
  };
  const auto requests = [=, &weight](const GpuPlan& plan) {
    std::vector all{planned_request(weight, plan, operands)};
    if (plan.has_split_k_pass()) all.push_back(add_parts_request(operands.epilogue));
    return all;
  };
  return {problem_key(weight, segment_of(tokens)),
          text("{} {}{}", name_of(operands.x), name_of(precision),
               invariant                                ? " invariant"
               : operands.may_gather                    ? " gathered"
               : operands.requantized                   ? " requantized"
               : rounds_scales(weight.scheme, operands) ? " rounded"
                                                        : ""),
          tokens, plans, requests};
}

GpuPlan chosen_plan(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands) {
  return plan_at_hand(*weight.device, question_of(weight, tokens, operands));
}

// `parts` is [terms of w or parts of K, M, terms of x, N].
void add_parts(LaunchList& list, const PackedWeight& weight, const ArrayView& parts, const Epilogue& epilogue) {
  list.add(weight.kernel(add_parts_request, epilogue.form()), parts, epilogue.fields(weight.scheme.columns));
}

// With `may_gather`, x is not yet in the order of the packed columns.
void multiply(LaunchList& list, const MatmulCall& call, const ArrayView& x, const Epilogue& epilogue,
              std::optional<int> term = {}, bool may_gather = false) {
  const PackedWeight& weight = *call.weight;
  const bool chunked = size_of(epilogue.y.dtype) == 2 && is_chunked(epilogue.y) &&
                       (!epilogue.residual || is_chunked(*epilogue.residual));
  const GpuOperands operands{
      x.dtype,           epilogue.form(), chunked, term, call.batch_invariant, call.in_precision_of_x,
      requantizes(call), may_gather};
  const std::int64_t tokens = largest_with_same_plans(x.shape[0]);
  const GpuPlan plan =
      call.choose ? call.choose(question_of(weight, tokens, operands)) : weight.cached(chosen_plan, tokens, operands);
  std::optional<Epilogue> parts;
  if (plan.has_split_k_pass()) parts = {list.workspace(DType::float32, {plan.split * x.shape[0], weight.rows()})};
  const bool gathers = plan.kernel == GpuPlan::gemv_gather;
  const ArrayView ordered = may_gather && !gathers ? staged(list, weight, {&x, 1}, 1) : x;
  Launch& launch =
      list.add(weight.kernel(planned_request, plan, operands), ordered, weight.fields(weight.expert(call.expert)),
               (parts ? *parts : epilogue).fields(weight.scheme.columns));
  if (plan.has_ring()) {
    add_ring_arguments(launch, weight, x.dtype);
    launch.arguments.push_back(gathers ? Argument(weight.columns, true) : Argument());
  }
  if (parts) add_parts(list, weight, reshaped(parts->y, {plan.split, x.shape[0], 1, weight.rows()}), epilogue);
}

// As many tokens at a time as the workspace allows.
void multiply_terms(LaunchList& list, const MatmulCall& call, const ArrayView& x, const Epilogue& epilogue) {
  const std::int64_t tokens = epilogue.tokens();
  const std::int64_t terms = x.shape[0] / tokens;
  const std::int64_t rows = call.weight->rows();
  const int passes = terms_of_weights(call.weight->scheme.format);
  const std::int64_t most = std::max<std::int64_t>(largest_parts / (4 * terms * passes * rows), 16);
  const ArrayView room = list.workspace(DType::float32, {passes * std::min(most, tokens) * terms * rows});
  for (std::int64_t first = 0; first < tokens; first += most) {
    const std::int64_t count = std::min(most, tokens - first);
    const ArrayView parts = reshaped(room, {passes, count, terms, rows});
    for (int pass = 0; pass < passes; ++pass) {
      multiply(list, call, slice(x, first * terms, count * terms),
               {reshaped(slice(parts, pass, 1), {count * terms, rows})},
               passes > 1 ? std::optional(pass) : std::nullopt);
    }
    add_parts(list, *call.weight, parts, epilogue.of_tokens(first, count));
  }
}

}  // namespace

std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant,
                               bool requantized) {
  GpuProblem problem = gpu_problem(weight, tokens, x, y, batch_invariant);
  problem.requantized = problem.rounds_scales = requantized;
  return ranked_plans(problem, tokens, tuned_plan(tuning_key(weight.facts, problem_key(weight, problem.segment))));
}

void add_gpu_matmul(LaunchList& list, const MatmulCall& call) {
  if (call.tokens() > max_tokens)
    throw value_error("x has {} rows, but a GPU takes at most {}", call.tokens(), max_tokens);
  if (size_of(call.xs[0].dtype) == 1 || call.activations) {
    const Activations kind_of_x = call.xs[0].dtype == DType::int8 ? Activations::int8 : Activations::e4m3;
    const auto [levels, scales] = quantized(list, call, call.activations.value_or(kind_of_x));
    for (std::int64_t first = 0; Epilogue epilogue : call.epilogues) {
      if (epilogue.y.dtype != DType::int32) epilogue.x_scales = slice(scales, first, epilogue.tokens());
      multiply(list, call, slice(levels, first, epilogue.tokens()), epilogue);
      first += epilogue.tokens();
    }
    return;
  }
  const int terms = terms_of_x(call.weight->scheme.format, call.xs[0].dtype);
  const bool is_whole =
      call.weight->facts.target.family == Family::cuda || call.xs[0].shape[1] == call.weight->packing.columns();
  const bool is_plain = is_whole && terms == 1 && call.xs.size() == 1 && !call.overlapping && is_chunked(call.xs[0]);
  const bool in_place = is_plain && !call.weight->packing.reordered;
  if (is_plain && !in_place && call.tokens() == 1) return multiply(list, call, call.xs[0], call.epilogues[0], {}, true);
  const ArrayView x = in_place ? call.xs[0] : staged(list, *call.weight, call.xs, terms);
  for (std::int64_t first = 0; const Epilogue& epilogue : call.epilogues) {
    const ArrayView rows = slice(x, first * terms, epilogue.tokens() * terms);
    terms > 1 ? multiply_terms(list, call, rows, epilogue) : multiply(list, call, rows, epilogue);
    first += epilogue.tokens();
  }
}

}  // namespace bitlathe
