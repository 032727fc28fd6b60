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
  const Target& target = weight.device->facts.target;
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
  if (compute_bound && !call.options->batch_invariant && (y != DType::int32 || weight.packing.has_short_sums())) {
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
std::pair<Array, Array> quantized(const MatmulCall& call, Activations levels) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  const DType dtype = dtype_for_levels(call, levels);
  const std::int64_t columns = weight.columns.shape[0] / (dtype == DType::uint8 ? 2 : 1);
  const Array staged = scratch_array(*weight.device, dtype, {call.tokens, columns}, stream);
  const Array scales = scratch_array(*weight.device, DType::float32, {call.tokens}, stream);
  std::int64_t first = 0;
  for (const ArrayView& x : call.xs) {
    const bool chunked = is_chunked(x) && !weight.packing.reordered;
    const std::optional<ArrayView> given =
        call.x_scales ? std::optional(slice(*call.x_scales, first, x.shape[0])) : std::nullopt;
    weight.kernel(rounding_request, x.dtype, dtype, levels, chunked, dtype_of(given))
        .run({x, given, weight.columns, slice(staged.view, first, x.shape[0]), slice(scales.view, first, x.shape[0])},
             stream);
    first += x.shape[0];
  }
  return {staged, scales};
}

GpuPlan chosen_plan(const PackedWeight& weight, std::int64_t tokens, const GpuOperands& operands,
                    bool batch_invariant) {
  return plan_at_hand({&weight, tokens, operands, batch_invariant});
}

Request planned_request(const PackedWeight& weight, const GpuPlan& plan, const GpuOperands& operands) {
  return gpu_matmul_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands);
}

void multiply(const MatmulCall& call, const ArrayView& x, const std::optional<ArrayView>& x_scales,
              const std::optional<ArrayView>& bias, const ArrayView& y, std::optional<int> term, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const bool invariant = call.options->batch_invariant;
  const GpuOperands operands{x.dtype, dtype_of(bias),      y.dtype, size_of(y.dtype) == 2 && is_chunked(y),
                             term,    x_scales.has_value()};
  const GpuPlan plan =
      given != nullptr ? *given : weight.cached(chosen_plan, largest_with_same_plans(y.shape[0]), operands, invariant);
  const Executable& kernel = weight.kernel(planned_request, plan, operands);
  std::optional<Array> parts;
  if (plan.has_split_k_pass())
    parts = scratch_array(*weight.device, DType::float32, {plan.split * y.shape[0], y.shape[1]}, call.options->stream);
  const std::optional<PackedWeight::Expert> own =
      weight.shape.size() == 3 ? std::optional(weight.expert(call.expert)) : std::nullopt;
  const std::optional<ArrayView> added = parts ? std::nullopt : bias;
  const std::array<Argument, 10> arguments{x,
                                           {own ? own->words : weight.words, true},
                                           {own ? own->scale_blocks : weight.scale_blocks, true},
                                           {own ? own->global_scales : weight.global_scales, true},
                                           {weight.values, true},
                                           x_scales,
                                           added,
                                           Argument::output(parts ? parts->view : y),
                                           weight.magnitudes.boost(weight.scheme.format, x.dtype).value_or(1),
                                           std::int64_t{weight.device->facts.processors}};
  kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()),
             call.options->stream);  // the last two are for kernels with a ring
  if (parts)
    add_terms(call, view_on(*weight.device, parts->view.data, DType::float32, {plan.split, y.shape[0], 1, y.shape[1]}),
              bias, y);
}

void multiply_terms(const MatmulCall& call, const ArrayView& x, const ArrayView& y, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const int passes = terms_of_weights(weight.scheme.format);
  const Array parts = scratch_array(*weight.device, DType::float32,
                                    {passes, y.shape[0], x.shape[0] / y.shape[0], y.shape[1]}, call.options->stream);
  for (int pass = 0; pass < passes; ++pass) {
    const ArrayView sums =
        view_on(*weight.device, slice(parts.view, pass, 1).data, DType::float32, {x.shape[0], y.shape[1]});
    multiply(call, x, std::nullopt, std::nullopt, sums, passes > 1 ? std::optional(pass) : std::nullopt, given);
  }
  add_terms(call, parts.view, call.bias, y);
}

// As many tokens at a time as the workspace allows.
void multiply_terms_in_runs(const MatmulCall& call, const ArrayView& x, const ArrayView& y, const GpuPlan* given) {
  const std::int64_t terms = x.shape[0] / y.shape[0];
  const std::int64_t token_size = 4 * terms * terms_of_weights(call.weight->scheme.format) * y.shape[1];
  const std::int64_t most = std::max<std::int64_t>(largest_parts / token_size, 16);
  for (std::int64_t first = 0; first < y.shape[0]; first += most) {
    const std::int64_t count = std::min(most, y.shape[0] - first);
    multiply_terms(call, slice(x, first * terms, count * terms), slice(y, first, count), given);
  }
}

}  // namespace

std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y,
                               bool batch_invariant) {
  const GpuProblem problem = gpu_problem(weight, tokens, x, y, batch_invariant);
  return ranked_plans(problem, tokens, tuned_plan(tuning_key(weight, problem.segment)));
}

void matmul_on_gpu(const MatmulCall& call, const GpuPlan* plan) {
  if (call.tokens > max_tokens) throw value_error("x has {} rows, but a GPU takes at most {}", call.tokens, max_tokens);
  if (size_of(call.xs[0].dtype) == 1 || call.options->activations) {
    const Activations own_kind = call.xs[0].dtype == DType::int8 ? Activations::int8 : Activations::e4m3;
    const auto [levels, scales] = quantized(call, call.options->activations.value_or(own_kind));
    for (std::int64_t first = 0; const ArrayView& y : call.ys) {
      const std::optional<ArrayView> own =
          y.dtype == DType::int32 ? std::nullopt : std::optional(slice(scales.view, first, y.shape[0]));
      multiply(call, slice(levels.view, first, y.shape[0]), own, call.bias, y, std::nullopt, plan);
      first += y.shape[0];
    }
    return;
  }
  const int terms = terms_of_x(call.weight->scheme.format, call.xs[0].dtype);
  const bool is_whole =
      call.weight->device->facts.target.family == Family::cuda || call.xs[0].shape[1] == call.weight->columns.shape[0];
  const bool in_place = is_whole && terms == 1 && call.xs.size() == 1 && !call.overlapping &&
                        !call.weight->packing.reordered && is_chunked(call.xs[0]);
  const Array x = in_place ? Array{call.xs[0], nullptr} : staged(*call.weight, call.xs, terms, call.options->stream);
  std::int64_t first = 0;
  for (const ArrayView& y : call.ys) {
    const ArrayView rows = slice(x.view, first * terms, y.shape[0] * terms);
    terms > 1 ? multiply_terms_in_runs(call, rows, y, plan)
              : multiply(call, rows, std::nullopt, call.bias, y, std::nullopt, plan);
    first += y.shape[0];
  }
}

}  // namespace bitlathe
