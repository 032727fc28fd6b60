#include "ops/matmul/gpu_levels.hpp"

#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t memory_bound_tokens = 64;

Activations levels_of(const MatmulCall& call) {
  if (call.activations) return *call.activations;
  return call.xs[0].dtype == DType::int8 ? Activations::int8 : Activations::e4m3;
}

// Whether the tensor cores take these levels, and can hold each weight's level - zero as one of them.
bool multiplies_natively(const PackedWeight& weight, Activations levels) {
  const Format& format = weight.scheme.format;
  const Target& target = weight.facts.target;
  const int signed_bits = format.bits + (format.bias > 0 && !weight.scheme.tables[zero_table] ? 0 : 1);
  const bool is_integer = format.kind == Format::Kind::integer;
  if (!target.has("sm_80") || is_shifted(weight.scheme) || weight.packing.span < weight.packing.tile_columns)
    return false;
  if (levels == Activations::int8) return is_integer && signed_bits <= 8;
  if (levels == Activations::int4) return is_integer && signed_bits <= 4 && !target.has("sm_90");
  const bool is_small_float = format.kind == Format::Kind::floating && weight.magnitudes.finite &&
                              format.exponent_bits <= 4 && format.bits - format.exponent_bits <= 4;
  return target.has("sm_90a") && (is_integer ? format.bits <= 4 : is_small_float);
}

// With one scale for each row, the exact sums are as fast.
bool gains_from_requantizing(const PackedWeight& weight) {
  return weight.int8_scales.shape[0] > 0 && weight.magnitudes.finite && weight.magnitudes.fits_int8 &&
         !(weight.packing.has_short_sums() && multiplies_natively(weight, Activations::int8));
}

// The form of int8 levels, if 8-bit tensor cores can take them.
std::optional<LevelsForm> int8_form(const PackedWeight& weight, bool may_round) {
  if (may_round && gains_from_requantizing(weight)) return LevelsForm{DType::int8, true};
  if (multiplies_natively(weight, Activations::int8)) return LevelsForm{DType::int8};
  return std::nullopt;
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

}  // namespace

// Levels stay narrow where that is faster. Otherwise they become 16-bit floats, which hold them exactly. A tile's sum
// of e4m3 products has 14 bits, which is too few for a float32 result.
LevelsForm levels_form(const MatmulCall& call, std::int64_t tokens) {
  const PackedWeight& weight = *call.weight;
  const Activations levels = levels_of(call);
  const DType y = call.epilogues[0].y.dtype;
  if (tokens > memory_bound_tokens && !call.batch_invariant && (y != DType::int32 || weight.packing.has_short_sums())) {
    const bool may_round = call.activations && (size_of(y) == 2 || call.in_precision_of_x);
    if (levels == Activations::int4 && multiplies_natively(weight, levels)) return {DType::uint8};
    if (const auto form = int8_form(weight, may_round); form && levels != Activations::e4m3) return *form;
    if (levels == Activations::e4m3 && size_of(y) == 2 && multiplies_natively(weight, levels)) return {DType::e4m3};
  }
  return {fits_float16(weight.scheme.format) ? DType::float16 : DType::bfloat16};
}

// The kernel that rounds x must pay for itself too.
bool gains_from_int8(const PackedWeight& weight, std::int64_t tokens) {
  return tokens > 2 * memory_bound_tokens && int8_form(weight, true).has_value();
}

std::pair<ArrayView, ArrayView> quantized(LaunchList& list, const MatmulCall& call, DType dtype) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t columns = weight.packing.columns() / (dtype == DType::uint8 ? 2 : 1);
  const ArrayView staged = list.workspace(dtype, {call.tokens(), columns});
  const ArrayView scales = list.workspace(DType::float32, {call.tokens()});
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    const bool chunked = is_chunked(x) && !weight.packing.reordered;
    const std::optional<ArrayView> given =
        call.x_scales ? std::optional(slice(*call.x_scales, first, x.shape[0])) : std::nullopt;
    list.add(weight.kernel(rounding_request, x.dtype, dtype, levels_of(call), chunked, dtype_of(given)), x, given,
             weight.columns, slice(staged, first, x.shape[0]), slice(scales, first, x.shape[0]));
    first += x.shape[0];
  }
  return {staged, scales};
}

}  // namespace bitlathe
