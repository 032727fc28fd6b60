#include "runtime/backends/cuda/capture.hpp"

namespace bitlathe::cuda {
namespace {

constexpr unsigned unsynchronized_destructor = 1;  // CUuserObject_flags; it is the only choice
constexpr unsigned move_reference = 1;             // CUuserObjectRetain_flags
constexpr int actively_capturing = 1;              // CUstreamCaptureStatus

}  // namespace

std::optional<Capture> capture_on(Stream stream) {
  int status = 0;
  if (stream != nullptr) driver().is_capturing.unchecked(stream, &status);
  if (status != actively_capturing) return std::nullopt;
  Capture capture;
  driver().describe_capture(stream, &status, &capture.number, &capture.graph, nullptr, nullptr);
  return capture;
}

void call_when_destroyed(Handle graph, void (*function)(void*), void* argument) {
  Handle object = nullptr;
  driver().create_user_object(&object, argument, function, 1, unsynchronized_destructor);
  driver().give_user_object(graph, object, 1, move_reference);
}

void CapturedMemory::keep(const Buffer& memory, Handle graph) {
  using Kept = std::pair<CapturedMemory*, Buffer>;
  const auto orphan = [](void* address) {
    const std::unique_ptr<Kept> kept(static_cast<Kept*>(address));
    const std::scoped_lock lock(kept->first->mutex_);
    kept->first->orphans_.push_back(std::move(kept->second));
  };
  call_when_destroyed(graph, orphan, std::make_unique<Kept>(this, memory).release());
}

void CapturedMemory::release_orphans() {
  std::vector<Buffer> freed;  // after the lock
  const std::scoped_lock lock(mutex_);
  freed.swap(orphans_);
}

}  // namespace bitlathe::cuda
