// The options that `bench` and `tune` share.
#pragma once

#include <cstddef>
#include <optional>

#include "cli/commands.hpp"
#include "runtime/device.hpp"

namespace bitlathe::cli {

struct Workload {
  explicit Workload(const WorkloadOptions& options);

  Device* device;
  bool on_gpu;
  std::string format;
  std::optional<std::int64_t> group_size;
  DType dtype;
  std::vector<Shape> shapes;
};

// A bar on standard error, if that is a terminal. It goes away when all is done.
void show_progress(std::size_t done, std::size_t count);

}  // namespace bitlathe::cli
