#pragma once

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

// out[..., K] = the rows of w [N, K] that `ids` picks. They are int32 or int64, and `out` is contiguous.
void embedding(const ArrayView& ids, const Weight& w, const ArrayView& out, Stream stream = nullptr);

}  // namespace bitlathe
