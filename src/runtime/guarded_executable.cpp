#include "runtime/guarded_executable.hpp"

#include "base/support/error.hpp"
#include "compiler/ir/print.hpp"
#include "runtime/host_staging.hpp"

namespace bitlathe {

GuardedExecutable::GuardedExecutable(ir::Kernel lowered, Device& device)
    : Executable(std::move(lowered), device.facts.memory), device_(&device) {
  walk(kernel().body, [&](const ir::Op& op) {
    if (op.code == ir::OpCode::assertion) assertions_.push_back(&op);
    prints_ |= op.code == ir::OpCode::print;
  });
}

void GuardedExecutable::start(BoundLaunch& launch, Stream stream) const {
  BoundLaunch staged = launch;
  const HostStaging staging(*device_, kernel(), staged);
  std::int32_t failed = 0;
  const Buffer failure = assertions_.empty() ? nullptr : device_->scratch(sizeof failed, stream);
  if (failure) device_->upload(failure.get(), &failed, sizeof failed, stream);
  enqueue(staged, failure.get(), stream);
  if (failure) device_->download(&failed, failure.get(), sizeof failed, stream);
  if (prints_) device_->synchronize(stream);
  if (failed > 0) throw Error(ErrorKind::value, ir::failure_of(*assertions_.at(failed - 1)));
  staging.end();
}

}  // namespace bitlathe
