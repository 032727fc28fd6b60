#include "runtime/backends/opencl/loader.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "runtime/backends/opencl/opencl.hpp"

namespace bitlathe::opencl {
namespace {

const Loader& opened_loader() try {
  static const Loader& opened = *new Loader;  // stays open for the buffers that are freed at exit
  return opened;
} catch (const Error& error) {
  throw system_error("OpenCL needs a loader for version 2.1 or later: {}", error.what());
}

// With none to list, these calls fail and leave the count at 0.
std::vector<cl_device_id> find_devices() {
  cl_uint count = 0;
  loader().platforms.unchecked(0, nullptr, &count);
  std::vector<cl_platform_id> platforms(count);
  if (count > 0) loader().platforms(count, platforms.data(), nullptr);
  std::vector<cl_device_id> devices;
  for (cl_platform_id platform : platforms) {
    count = 0;
    loader().devices.unchecked(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count);
    devices.resize(devices.size() + count);
    if (count > 0) loader().devices(platform, CL_DEVICE_TYPE_ALL, count, &devices[devices.size() - count], nullptr);
  }
  if (devices.empty()) throw system_error("OpenCL's loader finds no device; install a driver, such as PoCL for a CPU");
  std::ranges::stable_partition(devices, [](cl_device_id device) {
    return (fact_of<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
  });
  return devices;
}

}  // namespace

void check_status(cl_int status, std::string_view call) {
  if (status == CL_SUCCESS) return;
  const bool is_full = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_INVALID_BUFFER_SIZE;
  throw system_error("OpenCL error {} in {}{}", status, call, is_full ? ": the device has no room for a buffer" : "");
}

const Loader& loader() {
  const Loader& opened = opened_loader();
  if (!opened.process.is_current()) throw fork_error("OpenCL");
  return opened;
}

const std::vector<cl_device_id>& all_devices() {
  static const std::vector<cl_device_id> devices = find_devices();
  return devices;
}

int device_count() { return static_cast<int>(all_devices().size()); }

}  // namespace bitlathe::opencl
