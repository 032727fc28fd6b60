#include "weights/scheme_constants.hpp"

#include <array>
#include <utility>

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

std::int32_t table_kind(const Scheme& scheme, Table table) {
  const std::optional<DType> dtype = scheme.tables[table];
  return dtype ? static_cast<std::int32_t>(*dtype) : -1;
}

lang::Constants scale_block_constants(const Scheme& scheme, const Packing& packing) {
  return {{"scheme.bits", scheme.format.bits},
          {"scheme.bias", scheme.format.bias},
          {"scheme.exponent_bits", scheme.format.exponent_bits},
          {"scheme.span", packing.span},
          {"scheme.block_span", packing.block_span},
          {"scheme.scale_block_size", packing.scale_block_size},
          {"scheme.scales", table_kind(scheme, scale_table)},
          {"scheme.zeros", table_kind(scheme, zero_table)},
          {"scheme.offsets", table_kind(scheme, offset_table)},
          {"scheme.zeros_start", packing.table_starts[zero_table]},
          {"scheme.offsets_start", packing.table_starts[offset_table]}};
}

Request packing_request(std::string name, int bits) { return {"quant.packing", std::move(name), {{"bits", bits}}}; }

Request gpu_dequantize_request(const Scheme& scheme, const Packing& packing, DType out) {
  lang::Constants constants = scale_block_constants(scheme, packing);
  constants.merge(lang::Constants{{"out.dtype", out},
                                  {"scheme.decoder", decoder_of(scheme.format, true, out)},
                                  {"scheme.has_global", scheme.has_global_scale}});
  return {"quant.dequantize", "dequantize", std::move(constants)};
}

}  // namespace bitlathe
