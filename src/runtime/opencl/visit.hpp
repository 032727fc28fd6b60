// The host's arrays of one launch, on the device for its length.
#pragma once

#include "runtime/opencl/queue.hpp"

namespace bitlathe::opencl {

class Visit {
 public:
  // Arrays that overlap on the host do so on the device too.
  Visit(Queue& queue, const ir::Kernel& kernel, const Launch& launch);

  // Of any array of the launch.
  [[nodiscard]] Queue::Place place_of(const ArrayView& array) const;

  // Brings back the elements of those that the kernel writes, and nothing between them.
  void end() const;

 private:
  struct Span {
    std::byte* begin;
    std::byte* end;
    Buffer copy = {};

    // It keeps the host's alignment.
    [[nodiscard]] std::byte* on_device(const void* address) const;
  };

  [[nodiscard]] const Span& span_of(const ArrayView& array) const;

  Queue* queue_;
  std::vector<Span> spans_;
  std::vector<const ArrayView*> written_;
};

}  // namespace bitlathe::opencl
