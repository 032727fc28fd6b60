// A packed weight's values: all of them, or some rows.
#pragma once

#include "weights/packed_weight.hpp"

namespace bitlathe {

// `out` is a dense matrix: float32, or on a GPU any float. With `ids`, a matrix too, it has a line for each of those.
void add_dequantize(LaunchList& list, const PackedWeight& weight, const PackedWeight::Expert& arrays,
                    const std::optional<ArrayView>& ids, const ArrayView& out);

// `out` is a dense array of the weight's shape.
LaunchList dequantize_launches(const Weight& w, const ArrayView& out);

Request dequantize_request_for(const PackedWeight& weight, DType out, std::optional<DType> ids);

}  // namespace bitlathe
