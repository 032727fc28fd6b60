// The calls whose kernels a bundle holds for a weight.
#pragma once

#include "bundling/create.hpp"
#include "runtime/device.hpp"

namespace bitlathe::bundle {

// For weights as `quantize` makes them.
void rehearse_format(Device& device, const std::string& format, const Shape& shape, const Order& order);

// For each kind and shape of its quantized layers.
void rehearse_checkpoint(Device& device, const std::filesystem::path& path, const Order& order);

}  // namespace bitlathe::bundle
