#pragma once

#include "runtime/device.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(ir::Kernel lowered, const std::string& code, const Device& device, Handle context);

  void start(BoundLaunch& launch, Stream stream) const override;

  // For a node that a start of this kernel has made. `node` is the graph's, from which `instance` was made.
  void update(BoundLaunch& launch, Handle instance, Handle node) const;

 private:
  struct Parameters {
    std::vector<EncodedMap> maps;
    std::vector<void*> addresses;  // of the launch's values, and of those
  };

  [[nodiscard]] Parameters parameters_of(BoundLaunch& launch) const;
  [[nodiscard]] KernelNode node_for(const BoundLaunch& launch, Parameters& parameters) const;
  [[nodiscard]] std::int64_t shared_size(Occupancy occupancy) const;
  [[nodiscard]] bool may_overlap(const BoundLaunch& launch) const;

  Handle context_;
  const Device::Facts* facts_;
  bool overlaps_;
  Handle function_ = nullptr;
};

}  // namespace bitlathe::cuda
