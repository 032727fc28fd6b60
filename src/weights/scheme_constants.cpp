#include "weights/scheme_constants.hpp"

#include <array>
#include <utility>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe {

bool has_float_zeros(const Scheme& scheme) { return is_float(scheme.tables[zero_table].value_or(DType::uint8)); }

bool is_shifted(const Scheme& scheme) { return has_float_zeros(scheme) || scheme.tables[offset_table].has_value(); }

bool has_early_global_scale(const Scheme& scheme) {
  const DType scales = scheme.tables[scale_table].value_or(DType::e4m3);
  return scheme.has_global_scale &&
         (scheme.tables[offset_table] || (scales != DType::e4m3 && scales != DType::float16));
}

// Shifting a float's fields into place loses its infinities and NaNs, unless its exponent is as wide as the operand's.
std::string decoder_of(const Format& format, bool finite, DType x) {
  constexpr std::array names{"integer", "sign", "floating", "table", "wide"};
  const bool same_exponent = format.exponent_bits == 5 && x == DType::float16;
  return finite || same_exponent ? names.at(static_cast<int>(format.kind)) : "table";
}

SchemeFields scheme_fields(const Scheme& scheme, const Packing& packing) {
  const PointGrid* grid = packing.grid;
  const auto kind_of = [&](Table table) { return scheme.tables[table] ? static_cast<int>(*scheme.tables[table]) : -1; };
  return {{{"bits", packing.bits},
           {"bias", scheme.format.bias},
           {"exponent_bits", scheme.format.exponent_bits},
           {"span", packing.span},
           {"block_span", packing.block_span},
           {"scale_block_size", packing.scale_block_size},
           {"scales", kind_of(scale_table)},
           {"zeros", kind_of(zero_table)},
           {"offsets", kind_of(offset_table)},
           {"zeros_start", packing.table_starts[zero_table]},
           {"offsets_start", packing.table_starts[offset_table]},
           {"sub_bits", scheme.sub_scales.bits},
           {"sub_bias", scheme.sub_scales.bias},
           {"sub_start", packing.sub_scales_start},
           {"piece_words", packing.tile_words * 32 / packing.tile_columns},
           {"index_bits", grid != nullptr ? grid->index_bits() : 0},
           {"point_length", grid != nullptr ? grid->length : 0},
           {"sign_bit", grid != nullptr ? grid->sign_bit : -1}}};
}

lang::Constants scheme_constants(const Scheme& scheme, const Packing& packing, std::string_view suffix) {
  lang::Constants constants;
  for (const auto& [name, value] : scheme_fields(scheme, packing)) constants[text("scheme.{}{}", name, suffix)] = value;
  return constants;
}

Request packing_request(std::string name, int bits) { return {"quant.packing", std::move(name), {{"bits", bits}}}; }

Request dequantize_request(lang::Constants scheme, DType out, std::optional<DType> ids) {
  scheme.insert({{"out.dtype", out}, optional_tensor("ids", ids)});
  return {"quant.dequantize", "dequantize", std::move(scheme)};
}

lang::Constants::value_type optional_tensor(const std::string& name, std::optional<DType> dtype) {
  if (dtype) return {name + ".dtype", *dtype};
  return {name, {}};
}

}  // namespace bitlathe
