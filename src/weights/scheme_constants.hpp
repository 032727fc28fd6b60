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

// The fields of kernels/quant/scale_blocks.py's `Scheme`, in order. A GPU's kernel gets them as constants, each with
// `suffix` after its name.
using SchemeFields = std::array<std::pair<const char*, std::int64_t>, 18>;
SchemeFields scheme_fields(const Scheme& scheme, const Packing& packing);
lang::Constants scheme_constants(const Scheme& scheme, const Packing& packing, std::string_view suffix = "");

Request packing_request(std::string name, int bits);

// With no `ids` it gives all rows. A CPU's is for any scheme.
Request dequantize_request(lang::Constants scheme, DType out, std::optional<DType> ids);

// The constant for a tensor that a kernel may go without.
lang::Constants::value_type optional_tensor(const std::string& name, std::optional<DType> dtype);

}  // namespace bitlathe
