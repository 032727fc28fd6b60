#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/device.hpp"

namespace bitlathe {

// Arguments on which kernels can run any number of times without changing the real ones. Whatever one of them writes is
// a copy, with the original's strides and alignment, and arrays that share memory share it in the copy too.
class ScratchCopies {
 public:
  ScratchCopies(std::span<const Argument> real, std::span<const ir::Kernel* const> kernels, Device& device,
                Stream stream);

  [[nodiscard]] const std::vector<Argument>& arguments() const { return arguments_; }

  // Queues what makes the next kernel read the real values again.
  void reset(Stream stream) const;

 private:
  struct Copy {
    Buffer memory;
    void* to;
    const void* from;
    std::int64_t size;
    bool read;
  };

  Device* device_;
  std::vector<Argument> arguments_;
  std::vector<Copy> copies_;
};

}  // namespace bitlathe
