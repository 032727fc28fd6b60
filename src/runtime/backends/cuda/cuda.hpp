// The driver and NVRTC are opened at first use, so nothing of CUDA is needed to build or to import.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/device.hpp"

namespace bitlathe::cuda {

std::unique_ptr<Device> open(std::int64_t ordinal);

struct Cubin {
  std::string code;    // being machine code, it does not depend on the driver knowing the compiler's PTX
  std::string report;  // what ptxas said of it
};

// For an architecture such as "sm_90". For one such as "compute_80" the code is PTX. A card that NVRTC does not
// know gets code for the `earlier` architecture, if one is given.
Cubin compile(const std::string& source, const std::string& architecture, const std::string& earlier = {});

// The architecture that NVRTC is then asked for. Throws, with what to install, if it is missing or too old.
std::string architecture_for(const std::string& architecture, const std::string& earlier);
bool has_compiler(const std::string& architecture, const std::string& earlier);
std::string compiler_description();

}  // namespace bitlathe::cuda
