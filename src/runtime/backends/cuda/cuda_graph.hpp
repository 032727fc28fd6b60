// The CUDA graphs that bitlathe makes itself. A context must be current for the functions.
#pragma once

#include "runtime/device.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {

Buffer capture_stream();
Buffer captured(const Work& enqueue, Stream stream);  // a graph of what it queues there
Buffer instance_of(const Buffer& graph);

// Whether this thread is within `captured`, whose caller keeps the memory that the graph uses.
bool is_own_capture();

class CudaGraph final : public KernelGraph {
 public:
  CudaGraph(std::span<BoundLaunch* const> launches, Handle context);

  void update(std::size_t node, BoundLaunch& launch) override;
  void start(Stream stream) override;

 private:
  Handle context_;
  Buffer graph_;  // which owns the nodes
  Buffer instance_;
  std::vector<Handle> nodes_;
};

}  // namespace bitlathe::cuda
