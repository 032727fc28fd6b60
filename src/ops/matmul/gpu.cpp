#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/gpu_dense.hpp"
#include "ops/matmul/gpu_levels.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/matmul/tuning.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t max_tokens = 1 << 28;
constexpr std::int64_t largest_parts = 128 << 20;  // bytes of workspace for the products of terms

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
          tokens,
          plans,
          requests,
          invariant};
}

GpuPlan chosen_plan(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands) {
  return plan_at_hand(*weight.device, question_of(weight, tokens, operands));
}

// What only some calls have. Each is as in GpuOperands.
struct LaunchOptions {
  std::optional<int> term = {};
  bool requantized = false;
  bool may_gather = false;  // then x is not yet in the order of the packed columns
};

void multiply(LaunchList& list, const MatmulCall& call, const ArrayView& x, const Epilogue& epilogue,
              const LaunchOptions& options = {}) {
  const PackedWeight& weight = *call.weight;
  const bool chunked = size_of(epilogue.y.dtype) == 2 && is_chunked(epilogue.y) &&
                       (!epilogue.residual || is_chunked(*epilogue.residual));
  const GpuOperands operands{.x = x.dtype,
                             .epilogue = epilogue.form(),
                             .chunked_y = chunked,
                             .term = options.term,
                             .batch_invariant = call.batch_invariant,
                             .in_precision_of_x = call.in_precision_of_x,
                             .requantized = options.requantized,
                             .may_gather = options.may_gather};
  const std::int64_t tokens = largest_with_same_plans(x.shape[0]);
  const GpuPlan plan =
      call.choose ? call.choose(question_of(weight, tokens, operands)) : weight.cached(chosen_plan, tokens, operands);
  std::optional<Epilogue> parts;
  if (plan.has_split_k_pass()) parts = {list.workspace(DType::float32, {plan.split * x.shape[0], weight.rows()})};
  const bool gathers = plan.kernel == GpuPlan::gemv_gather;
  const ArrayView ordered = options.may_gather && !gathers ? staged(list, weight, {&x, 1}, 1) : x;
  Launch& launch =
      list.add(weight.kernel(planned_request, plan, operands), ordered, weight.fields(weight.expert(call.expert)),
               (parts ? *parts : epilogue).fields(weight.scheme.columns));
  if (plan.has_ring()) {
    add_ring_arguments(launch, weight, x.dtype);
    launch.arguments.push_back(gathers ? Argument(weight.columns, true) : Argument());
  }
  if (parts) add_parts(list, weight, reshaped(parts->y, {plan.split, x.shape[0], 1, weight.rows()}), epilogue);
}

// As many as the workspace has room for the products of their terms.
std::int64_t tokens_at_once(const PackedWeight& weight, std::int64_t terms) {
  return std::max<std::int64_t>(largest_parts / (4 * terms * terms_of_weights(weight.scheme.format) * weight.rows()),
                                16);
}

void multiply_terms(LaunchList& list, const MatmulCall& call, const ArrayView& x, const Epilogue& epilogue) {
  const std::int64_t tokens = epilogue.tokens();
  const std::int64_t terms = x.shape[0] / tokens;
  const std::int64_t rows = call.weight->rows();
  const int passes = terms_of_weights(call.weight->scheme.format);
  const std::int64_t most = tokens_at_once(*call.weight, terms);
  const ArrayView room = list.workspace(DType::float32, {passes * std::min(most, tokens) * terms * rows});
  for (std::int64_t first = 0; first < tokens; first += most) {
    const std::int64_t count = std::min(most, tokens - first);
    const ArrayView parts = reshaped(room, {passes, count, terms, rows});
    for (int pass = 0; pass < passes; ++pass) {
      multiply(list, call, slice(x, first * terms, count * terms),
               {reshaped(slice(parts, pass, 1), {count * terms, rows})},
               {passes > 1 ? std::optional(pass) : std::nullopt});
    }
    add_parts(list, *call.weight, parts, epilogue.of_tokens(first, count));
  }
}

// Where the weight is dequantized for a float32 x. Any plan but `gemm_dense` stands for `multiply_terms`, whose
// matmuls have so many `rows_of_terms`.
PlanQuestion place_question(const PackedWeight& weight, std::int64_t tokens, std::int64_t rows_of_terms,
                            const EpilogueForm& epilogue) {
  const int passes = terms_of_weights(weight.scheme.format);
  const PlanQuestion fused =
      question_of(weight, rows_of_terms,
                  {.x = DType::bfloat16, .epilogue = {}, .term = passes > 1 ? std::optional(0) : std::nullopt});
  const auto plans = [=, &weight](const Target& target, std::optional<GpuPlan> tuned, bool in_order) {
    GpuProblem problem = gpu_problem(weight, rows_of_terms, DType::bfloat16, DType::float32, false);
    problem.target = &target;
    const auto [dense, dense_time] = best_dense_plan(weight, problem, tokens);
    if (in_order) return std::vector{dense};
    std::vector<GpuPlan> all = fused.plans(target, tuned, false);
    const bool is_faster = dense_time < estimated_time_in_terms(all.at(0), problem, tokens, passes);
    all.insert(is_faster ? all.begin() : all.end(), dense);
    return all;
  };
  const auto requests = [=, &weight](const GpuPlan& plan) {
    return plan.kernel == GpuPlan::gemm_dense ? dense_requests(weight, plan, epilogue) : fused.requests(plan);
  };
  return {fused.problem, text("float32 {}", tokens), tokens, plans, requests};
}

GpuPlan chosen_place(const PackedWeight& weight, std::int64_t tokens, std::int64_t rows_of_terms,
                     const EpilogueForm& epilogue) {
  return plan_at_hand(*weight.device, place_question(weight, tokens, rows_of_terms, epilogue));
}

std::optional<GpuPlan> dense_plan_for(const MatmulCall& call) {
  if (!may_dequantize_first(call)) return std::nullopt;
  const PackedWeight& weight = *call.weight;
  const std::int64_t m = call.epilogues[0].tokens();
  const std::int64_t tokens = largest_with_same_plans(m);
  const std::int64_t rows = largest_with_same_plans(float32_terms * std::min(m, tokens_at_once(weight, float32_terms)));
  const EpilogueForm epilogue = call.epilogues[0].form();
  const GpuPlan plan = call.choose ? call.choose(place_question(weight, tokens, rows, epilogue))
                                   : weight.cached(chosen_place, tokens, rows, epilogue);
  return plan.kernel == GpuPlan::gemm_dense ? std::optional(plan) : std::nullopt;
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
    const LevelsForm form = levels_form(call, call.epilogues[0].tokens());
    const auto [levels, scales] = quantized(list, call, form.dtype);
    for (std::int64_t first = 0; Epilogue epilogue : call.epilogues) {
      if (epilogue.y.dtype != DType::int32) epilogue.x_scales = slice(scales, first, epilogue.tokens());
      multiply(list, call, slice(levels, first, epilogue.tokens()), epilogue, {.requantized = form.requantized});
      first += epilogue.tokens();
    }
    return;
  }
  if (const std::optional<GpuPlan> plan = dense_plan_for(call)) return add_dense_matmul(list, call, *plan);
  const int terms = terms_of_x(call.weight->scheme.format, call.xs[0].dtype);
  const bool is_whole =
      call.weight->facts.target.family == Family::cuda || call.xs[0].shape[1] == call.weight->packing.columns();
  const bool is_plain = is_whole && terms == 1 && call.xs.size() == 1 && !call.overlapping && is_chunked(call.xs[0]);
  const bool in_place = is_plain && !call.weight->packing.reordered;
  if (is_plain && !in_place && call.tokens() == 1)
    return multiply(list, call, call.xs[0], call.epilogues[0], {.may_gather = true});
  const ArrayView x = in_place ? call.xs[0] : staged(list, *call.weight, call.xs, terms);
  for (std::int64_t first = 0; const Epilogue& epilogue : call.epilogues) {
    const ArrayView rows = slice(x, first * terms, epilogue.tokens() * terms);
    terms > 1 ? multiply_terms(list, call, rows, epilogue) : multiply(list, call, rows, epilogue);
    first += epilogue.tokens();
  }
}

}  // namespace bitlathe
