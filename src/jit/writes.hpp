#pragma once

#include <vector>

#include "jit/autotune.hpp"

namespace bitlathe {

// A kernel's parameters, before any call has said what the dtypes are, which tensors are left out, or where it runs.
// One is `written` if any candidate writes it, on a CPU or a GPU, with all tensors given or all but one.
std::vector<ir::Parameter> parameters_of_any_call(const UserKernel& kernel, const Candidates& candidates);

}  // namespace bitlathe
