#pragma once

#include "ops/matmul/matmul.hpp"

namespace bitlathe {

// All that matmul needs for up to `max_m` rows of an x of this type, or for a stack all that `experts` needs.
Kernels kernels_for(const Weight& w, std::int64_t max_m, DType x, const WarmupOptions& options,
                    const PlanChooser& choose = {});

}  // namespace bitlathe
