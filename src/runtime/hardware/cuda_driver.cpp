#include "runtime/hardware/cuda_driver.hpp"

#include "base/support/error.hpp"

namespace bitlathe::cuda {

const Driver& driver() {
  try {
    static const Driver& opened = *new Driver;  // stays open for the buffers that are freed at exit
    return opened;
  } catch (const Error& error) {
    throw system_error("CUDA needs NVIDIA's driver, version 525 or later: {}", error.what());
  }
}

void check(int status, std::string_view call) {
  if (status == 0) return;
  const char* reason = nullptr;
  driver().error_string.unchecked(status, &reason);
  throw system_error("CUDA error {} in {}: {}", status, call, reason != nullptr ? reason : "unknown");
}

int device_count() {
  int count = 0;
  driver().init(0);
  driver().device_count(&count);
  return count;
}

std::string driver_version() {
  int version = 0;
  driver().version(&version);
  return text("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace bitlathe::cuda
