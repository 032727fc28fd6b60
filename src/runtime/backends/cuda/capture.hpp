// Memory that a captured graph uses must last as long as the graph, which belongs to the caller.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "runtime/engine.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {

struct Capture {
  unsigned long long number = 0;
  Handle graph = nullptr;
};

std::optional<Capture> capture_on(Stream stream);

// Once the graph and its instances are gone. It is called on a thread of the driver's, and must not call the driver.
void call_when_destroyed(Handle graph, void (*function)(void*), void* argument);

// Like its device, it is never destroyed.
class CapturedMemory {
 public:
  void keep(const Buffer& memory, Handle graph);
  void release_orphans();  // what only graphs that are gone had kept

 private:
  std::mutex mutex_;
  std::vector<Buffer> orphans_;
};

}  // namespace bitlathe::cuda
