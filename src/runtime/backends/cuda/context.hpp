#pragma once

#include "runtime/engine.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {

inline constexpr int relaxed_capture = 2;    // CUstreamCaptureMode
inline constexpr unsigned non_blocking = 1;  // CUstream_flags

// A handle that is destroyed with its last copy.
template <typename Create, typename Destroy, typename... Arguments>
Buffer made(const Create& create, const Destroy& destroy, Arguments... arguments) {
  Handle handle = nullptr;
  create(&handle, arguments...);
  return Buffer(handle, destroy.unchecked);
}

// Makes a context current for a while, and allows the calls that would otherwise break another stream's capture.
class Entered {
 public:
  explicit Entered(Handle context) {
    driver().push_context.unchecked(context);
    driver().exchange_capture_mode.unchecked(&mode_);
  }
  ~Entered() {
    Handle popped = nullptr;
    api_->exchange_capture_mode.unchecked(&mode_);
    api_->pop_context.unchecked(&popped);
  }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  const Driver* api_ = &driver();
  int mode_ = relaxed_capture;
};

}  // namespace bitlathe::cuda
