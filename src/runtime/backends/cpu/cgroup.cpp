#include "runtime/backends/cpu/cgroup.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "base/support/integers.hpp"

namespace bitlathe::cpu {
namespace {

// Version 2 has "QUOTA PERIOD" or "max PERIOD" in one file. Version 1 has two, and a quota of -1 for none.
std::optional<int> limit_in(const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  const bool is_read =
      std::ifstream(group / "cpu.max") >> quota >> period ||
      (std::ifstream(group / "cpu.cfs_quota_us") >> quota && std::ifstream(group / "cpu.cfs_period_us") >> period);
  if (!is_read || quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), std::numeric_limits<int>::max()));
}

}  // namespace

// A line is "ID:CONTROLLERS:PATH". A container may see its own group as the root, which the walk upwards reaches too.
std::optional<int> cgroup_limit(const std::filesystem::path& root) {
  std::optional<int> least;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (std::filesystem::path group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<int> limit = limit_in(mount / group)) least = std::min(*limit, least.value_or(*limit));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace bitlathe::cpu
