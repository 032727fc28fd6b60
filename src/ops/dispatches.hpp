// Checked calls as a recording keeps them.
#pragma once

#include "ops/matmul/matmul.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe {

// From the bytes that move and the multiply-adds, whichever takes longer on such a device.
double rough_seconds(const Device& device, double bytes, double products);

void record_matmul(const ArrayView& x, const Weight& w, const ArrayView& y, const MatmulOptions& options);
void record_experts(const ArrayView& x, const Weight& w, const ArrayView& ids, const ArrayView& y,
                    const ExpertsOptions& options);

}  // namespace bitlathe
