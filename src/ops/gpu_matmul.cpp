#include <algorithm>
#include <cmath>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "ops/requests.hpp"
#include "ops/tuning.hpp"
#include "support/error.hpp"
#include "types/dtype.hpp"

namespace bitlathe {
namespace {

using Kind = Format::Kind;

constexpr std::int64_t max_tokens = 1 << 28;

enum class Stage : std::uint8_t { gather, quantize, multiply, add_terms };

std::uint64_t variant(Stage stage, const GpuOperands& operands, int detail = 0) {
  std::uint64_t number = static_cast<std::uint64_t>(detail) << 8 |
                         (operands.term.value_or(3) << 2 | (operands.scaled_x ? 2 : 0) | (operands.chunked_y ? 1 : 0));
  for (const DType dtype : {operands.x, operands.y, operands.bias.value_or(DType::boolean)})
    number = number << 8 | static_cast<std::uint64_t>(dtype);
  return number << 8 | static_cast<std::uint64_t>(stage);
}

// Whether a matrix of 16-bit numbers has separate rows of whole, aligned 16-byte chunks.
bool is_chunked(const ArrayView& matrix) {
  const bool rows_fit = matrix.shape[0] == 1 || (matrix.strides[0] % 8 == 0 && matrix.strides[0] >= matrix.shape[1]);
  return size_of(matrix.dtype) == 2 && rows_fit && matrix.shape[1] % 8 == 0 && matrix.strides[1] == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
}

bool fits_float16(const Format& format) {
  if (format.kind == Kind::table)
    return std::max(format.highest, -format.lowest) >= 0x1p-4F &&
           std::max(format.highest, -format.lowest) <= 0x1.ffcp15F;
  return format.highest <= 0x1.ffcp15F;
}

// Tensor cores take 16-bit floats. Any other x becomes bfloat16 terms that add up to it, as does a float16 x beside
// weights that only a bfloat16 can reach.
int terms_of_x(const Format& format, DType x) {
  if (x == DType::float32) return 3;
  return x == DType::float16 && !fits_float16(format) ? 2 : 1;
}

// Then values that a bfloat16 would round are cut into terms too.
int terms_of_weights(const Format& format) {
  if (format.kind == Kind::wide) return format.wide_dtype() == DType::float16 ? 2 : 1;
  return format.kind == Kind::table ? 3 : 1;
}

// [tokens * terms, packed columns]
Array staged(const MatmulCall& call, int terms) {
  const PackedWeight& weight = *call.weight;
  const DType given = call.xs[0].dtype;
  const DType dtype = terms > 1 ? DType::bfloat16 : given;
  const std::int64_t columns = weight.columns.shape[0];
  Array copy = scratch_array(*weight.device, dtype, {call.tokens, terms, columns}, call.options->stream);
  const Executable& gather = weight.executable(variant(Stage::gather, {given, {}, dtype}), [&] {
    return Request{"gpu_staging", "gather", {{"x.dtype", given}, {"staged.dtype", dtype}}};
  });
  std::int64_t first = 0;
  for (const ArrayView& x : call.xs) {
    gather.run({x, weight.columns, slice(copy.view, first, x.shape[0])}, call.options->stream);
    first += x.shape[0];
  }
  copy.view = view_on(*weight.device, copy.view.data, dtype, {call.tokens * terms, columns});
  return copy;
}

// Whether level - zero is an int8, and a whole tile shares a scale.
bool suits_int8_wgmma(const PackedWeight& weight) {
  const Scheme& scheme = weight.scheme;
  const bool fits = scheme.format.bits < 8 || (scheme.format.bias > 0 && !scheme.tables[zero_table]);
  return scheme.format.kind == Kind::integer && fits && !is_shifted(scheme) &&
         weight.packing.span >= weight.packing.tile_columns && weight.device->facts.target.has("sm_90a");
}

// Levels stay int8 where that is faster. Otherwise they become 16-bit floats, which hold them exactly.
DType dtype_for_levels(const MatmulCall& call, DType levels) {
  const Format& format = call.weight->scheme.format;
  const bool compute_bound =
      call.ys[0].shape[0] > 64 && !call.options->batch_invariant && call.ys[0].dtype != DType::int32;
  if (levels == DType::int8 && compute_bound && suits_int8_wgmma(*call.weight)) return levels;
  return fits_float16(format) ? DType::float16 : DType::bfloat16;
}

// The levels [tokens, packed columns], and their scales.
std::pair<Array, Array> quantized(const MatmulCall& call, DType levels) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  const Array staged =
      scratch_array(*weight.device, dtype_for_levels(call, levels), {call.tokens, weight.columns.shape[0]}, stream);
  const Array scales = scratch_array(*weight.device, DType::float32, {call.tokens}, stream);
  std::int64_t first = 0;
  for (const ArrayView& x : call.xs) {
    const bool chunked = is_chunked(x) && !weight.packing.reordered;
    const GpuOperands types{x.dtype, call.x_scales ? std::optional(call.x_scales->dtype) : std::nullopt,
                            staged.view.dtype, chunked};
    const auto request = [&] {
      return Request{"gpu_quantize",
                     "quantize",
                     {{"x.dtype", x.dtype},
                      {"staged.dtype", types.y},
                      {"levels", levels},
                      {"chunked", chunked},
                      {types.bias ? "given_scales.dtype" : "given_scales",
                       types.bias ? lang::Constant(*types.bias) : lang::Constant()}}};
    };
    const std::optional<ArrayView> given =
        call.x_scales ? std::optional(slice(*call.x_scales, first, x.shape[0])) : std::nullopt;
    weight.executable(variant(Stage::quantize, types, static_cast<int>(levels)), request)
        .run({x, given, weight.columns, slice(staged.view, first, x.shape[0]), slice(scales.view, first, x.shape[0])},
             stream);
    first += x.shape[0];
  }
  return {staged, scales};
}

void multiply(const MatmulCall& call, const ArrayView& x, const std::optional<ArrayView>& x_scales,
              const std::optional<ArrayView>& bias, const ArrayView& y, std::optional<int> term, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const bool invariant = call.options->batch_invariant;
  const GpuOperands operands{
      x.dtype, bias ? std::optional(bias->dtype) : std::nullopt, y.dtype, is_chunked(y), term, x_scales.has_value()};
  const auto request = [&] {
    const GpuPlan plan = given != nullptr ? *given : gpu_plans(weight, y.shape[0], x.dtype, y.dtype, invariant).at(0);
    return gpu_matmul_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands);
  };
  const int detail = 2 * segment_of(y.shape[0]) + (invariant ? 1 : 0);
  const Executable& kernel = given != nullptr ? weight.device->executable(request())
                                              : weight.executable(variant(Stage::multiply, operands, detail), request);
  const std::array<Argument, 10> arguments{x,
                                           {weight.words, true},
                                           {weight.records, true},
                                           {weight.global_scales, true},
                                           {weight.values, true},
                                           x_scales,
                                           bias,
                                           y,
                                           weight.magnitudes.boost(weight.scheme.format, x.dtype).value_or(1),
                                           std::int64_t{weight.device->facts.processors}};
  kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()),
             call.options->stream);  // the last two are for wgmma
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
  const GpuOperands operands{x.dtype, call.bias ? std::optional(call.bias->dtype) : std::nullopt, y.dtype};
  weight
      .executable(variant(Stage::add_terms, operands),
                  [&] { return Request{"gpu_staging", "add_terms", output_constants(operands)}; })
      .run({parts.view, call.bias, y}, call.options->stream);
}

}  // namespace

GpuProblem gpu_problem(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant) {
  const Scheme& scheme = weight.scheme;
  const Device::Facts& facts = weight.device->facts;
  const bool may_round = x == DType::int8 || (size_of(y) == 2 && weight.magnitudes.boost(scheme.format, x).has_value());
  const bool heavy =
      scheme.format.kind == Kind::table || !weight.magnitudes.finite || is_shifted(scheme) || scheme.has_global_scale;
  return {&weight.packing, weight.rows(), segment_of(tokens), batch_invariant, may_round,
          heavy,           &facts.target, facts.processors,   x == DType::int8};
}

std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y,
                               bool batch_invariant) {
  std::vector<GpuPlan> plans = gpu_plans(gpu_problem(weight, tokens, x, y, batch_invariant));
  const auto tuned = std::ranges::find(plans, tuned_plan(tuning_key(weight, segment_of(tokens))));
  if (tuned != plans.end() && x != DType::int8) std::rotate(plans.begin(), tuned, tuned + 1);
  return plans;
}

void matmul_on_gpu(const MatmulCall& call, const GpuPlan* plan) {
  if (call.tokens > max_tokens) throw value_error("x has {} rows, but a GPU takes at most {}", call.tokens, max_tokens);
  if (size_of(call.xs[0].dtype) == 1 || call.options->activations) {
    const auto [levels, scales] = quantized(call, call.options->activations.value_or(call.xs[0].dtype));
    for (std::int64_t first = 0; const ArrayView& y : call.ys) {
      const std::optional<ArrayView> own =
          y.dtype == DType::int32 ? std::nullopt : std::optional(slice(scales.view, first, y.shape[0]));
      multiply(call, slice(levels.view, first, y.shape[0]), own, call.bias, y, std::nullopt, plan);
      first += y.shape[0];
    }
    return;
  }
  const int terms = terms_of_x(call.weight->scheme.format, call.xs[0].dtype);
  const bool in_place = terms == 1 && call.xs.size() == 1 && !call.overlapping && !call.weight->packing.reordered &&
                        is_chunked(call.xs[0]);
  const Array x = in_place ? Array{call.xs[0], nullptr} : staged(call, terms);
  std::int64_t first = 0;
  for (const ArrayView& y : call.ys) {
    const ArrayView rows = slice(x.view, first * terms, y.shape[0] * terms);
    terms > 1 ? multiply_terms(call, rows, y, plan)
              : multiply(call, rows, std::nullopt, call.bias, y, std::nullopt, plan);
    first += y.shape[0];
  }
}

}  // namespace bitlathe
