// A weight's scheme as kernels/quant reads it, and the kernels there that pack and decode.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/request.hpp"
#include "weights/packing.hpp"

namespace bitlathe {

bool has_float_zeros(const Scheme& scheme);

// Whether some of each value is added after the scaling.
bool is_shifted(const Scheme& scheme);

// Whether a GPU puts the global scale on each scale. It goes on the result if no offset or overflow stands in the way.
bool has_early_global_scale(const Scheme& scheme);

// The method of kernels/quant/decode.py for a format. `finite` says that no code is an infinity or a NaN.
std::string decoder_of(const Format& format, bool finite, DType x);

// How kernels know a table's type: its dtype's number, or -1.
std::int32_t table_kind(const Scheme& scheme, Table table);

lang::Constants scale_block_constants(const Scheme& scheme, const Packing& packing);

Request packing_request(std::string name, int bits);
Request gpu_dequantize_request(const Scheme& scheme, const Packing& packing, DType out);

}  // namespace bitlathe
