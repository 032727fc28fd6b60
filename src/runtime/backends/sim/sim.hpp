// The simulator runs lowered GPU kernels on the host, with each instruction's portable body. It poisons fresh memory,
// and reports accesses out of bounds or out of alignment, races and deadlocks, each with its source line.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.hpp"

namespace bitlathe::sim {

std::unique_ptr<Device> open(const std::string& name);

}  // namespace bitlathe::sim
