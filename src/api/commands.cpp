#include "bitlathe/commands.hpp"

#include "runtime/device.hpp"
#include "runtime/queue/recording.hpp"
#include "runtime/timeline.hpp"

namespace bitlathe {

Commands Commands::record(std::string_view device, const std::function<void()>& calls) {
  queue::begin_recording(device_named(device));
  try {
    calls();
  } catch (...) {
    queue::drop_recording();
    throw;
  }
  return Commands(queue::end_recording());
}

void trace(const std::filesystem::path& path, const std::function<void()>& work) {
  timeline::start(path);
  try {
    work();
  } catch (...) {
    timeline::finish();
    throw;
  }
  timeline::finish();
}

}  // namespace bitlathe
