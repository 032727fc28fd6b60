#include "runtime/hardware/hip_runtime.hpp"

#include "base/support/environment.hpp"
#include "base/support/error.hpp"

namespace bitlathe::hip {

// By its name alone, the copy that PyTorch has loaded is found first.
SharedLibrary rocm_library(std::string_view stem) {
  for (const std::string& folder : {std::string(), environment("ROCM_PATH").value_or("/opt/rocm") + "/lib/"}) {
    for (const int major : {7, 6}) {
      try {
        return SharedLibrary(text("{}{}.so.{}", folder, stem, major));
      } catch (const Error& error) {
        log(error.what());
      }
    }
  }
  throw system_error("HIP needs ROCm 6 or 7, but no {} was found; install it, or set ROCM_PATH", stem);
}

const Runtime& runtime() {
  static const Runtime& opened = *new Runtime;  // stays open for the buffers that are freed at exit
  return opened;
}

void check_call(int status, std::string_view call) {
  if (status == 0) return;
  const char* (*reason)(int) = nullptr;
  runtime().library.bind(reason, "hipGetErrorString");
  throw system_error("HIP error {} in {}: {}", status, call, reason(status));
}

int device_count() {
  int count = 0;
  runtime().device_count(&count);
  return count;
}

}  // namespace bitlathe::hip
