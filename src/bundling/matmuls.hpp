// The calls whose kernels a bundle holds for a weight.
#pragma once

#include "bundling/create.hpp"
#include "bundling/kernels.hpp"

namespace bitlathe::bundle {

// For weights as `quantize` makes them.
void add_format(TargetKernels& kernels, const std::string& format, const Shape& shape, const Order& order);

// For each kind and shape of its quantized layers. Gives whether it has any.
bool add_checkpoint(TargetKernels& kernels, const std::filesystem::path& path, const Order& order);

}  // namespace bitlathe::bundle
