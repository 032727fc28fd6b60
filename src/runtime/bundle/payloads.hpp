// A wheel may have a folder of common kernels for each target: payloads/cuda-sm_90/kernels.bundle, beside lib.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace bitlathe::bundle {

struct Payload {
  std::string device;
  std::string target;          // the payload's, or the device's if it gets none
  std::filesystem::path file;  // empty if it gets none
  std::string reason;
};

// For each device that the probe reports, and for BITLATHE_TARGET if none is of its kind.
std::vector<Payload> chosen_payloads();
bool has_payloads();

}  // namespace bitlathe::bundle
