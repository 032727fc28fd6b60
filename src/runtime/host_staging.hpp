// The host's arrays of one launch, on a device for its length.
#pragma once

#include "runtime/device.hpp"

namespace bitlathe {

class HostStaging {
 public:
  // Points the launch's values at the copies. Arrays that overlap on the host do so on the device too.
  HostStaging(Device& device, const ir::Kernel& kernel, BoundLaunch& launch);

  // Brings back the elements of those that the kernel writes, and nothing between them.
  void end() const;

 private:
  struct Span {
    std::byte* begin;
    std::byte* end;
    bool is_needed;  // what the host has there
    Buffer copy = {};
  };

  // It keeps the host's alignment.
  [[nodiscard]] std::byte* on_device(void* address) const;

  Device* device_;
  std::vector<Span> spans_;
  std::vector<const ArrayView*> written_;
};

}  // namespace bitlathe
