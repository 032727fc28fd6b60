#pragma once

#include <vector>

#include "runtime/device.hpp"

namespace bitlathe {

// A kernel that notes a failed assertion in a word of memory, as compiler/codegen/group_printer.hpp says. A launch of
// one that has assertions waits for it, and so does one that writes the host's arrays.
class GuardedExecutable : public Executable {
 public:
  GuardedExecutable(ir::Kernel lowered, Device& device);

 protected:
  // All of the launch's pointers are the device's.
  virtual void enqueue(BoundLaunch& launch, void* failure, Stream stream) const = 0;

 private:
  void start(BoundLaunch& launch, Stream stream) const final;

  Device* device_;
  std::vector<const ir::Op*> assertions_;
  bool prints_ = false;
};

}  // namespace bitlathe
