// One device's context, its only queue, and its memory.
//
// OpenCL has buffers and no addresses. So each buffer gets a range of the host's addresses with no memory behind it,
// and a pointer into that stands for a place in the buffer. Any other pointer is the host's own.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/backends/opencl/loader.hpp"
#include "runtime/device.hpp"

namespace bitlathe::opencl {

class Queue {
 public:
  struct Place {
    cl_mem buffer = nullptr;
    std::int64_t offset = 0;
  };

  explicit Queue(cl_device_id device);

  [[nodiscard]] cl_context context() const { return context_.get(); }
  [[nodiscard]] cl_command_queue handle() const { return queue_.get(); }

  Buffer allocate(std::int64_t size);

  // Drivers take long to make a buffer, so small ones come back for reuse. The queue's order makes that safe.
  Buffer borrow(std::int64_t size);

  [[nodiscard]] std::optional<Place> find(const void* address) const;

  // Either side may be the host's. Then it is done with that when this returns.
  void copy(void* to, const void* from, std::int64_t size);

  void finish();

 private:
  struct Range {
    Owned<cl_mem> buffer;
    std::int64_t size;
  };

  using Parcels = std::vector<std::vector<std::byte>>;

  [[nodiscard]] std::unique_lock<std::mutex> locked() const;
  void send(Place target, const void* from, std::int64_t size);
  Parcels take_parcels();

  Owned<cl_context> context_;
  Owned<cl_command_queue> queue_;
  Process process_;
  mutable std::mutex mutex_;
  std::map<std::uintptr_t, Range> ranges_;
  std::multimap<std::int64_t, Buffer> idle_;  // by size, which is a power of two
  Parcels parcels_;                           // copies of what queued writes read
};

}  // namespace bitlathe::opencl
