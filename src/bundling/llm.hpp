#pragma once

#include "bundling/create.hpp"
#include "bundling/kernels.hpp"

namespace bitlathe::bundle {

// All that the engine needs to load and run the checkpoint. Gives the reason if it is no model of the engine's.
std::optional<std::string> add_language_model(TargetKernels& kernels, const std::filesystem::path& path,
                                              const Order& order);

}  // namespace bitlathe::bundle
