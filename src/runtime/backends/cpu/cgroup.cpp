#include "runtime/backends/cpu/cgroup.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include <vector>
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

// The process's group for a controller, and those above it. A line is "ID:CONTROLLERS:PATH". A container may see its
// own group as the root, which the walk upwards reaches too.
std::vector<std::filesystem::path> groups_for(const std::string& controller, const std::filesystem::path& root) {
  std::vector<std::filesystem::path> groups;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller);
    for (std::filesystem::path group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      groups.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return groups;
}

// In a file whose lines each start with a name and a number.
std::optional<std::int64_t> figure_in(const std::filesystem::path& file, std::string_view wanted) {
  std::ifstream lines(file);
  std::int64_t figure = 0;
  for (std::string name, rest; lines >> name >> figure; std::getline(lines, rest)) {
    if (name == wanted) return figure;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> cgroup_limit(const std::filesystem::path& root) {
  std::optional<int> least;
  for (const std::filesystem::path& group : groups_for("cpu", root)) {
    if (const std::optional<int> limit = limit_in(group)) least = std::min(*limit, least.value_or(*limit));
  }
  return least;
}

// A group's cached files do not count, as they give way.
std::int64_t available_memory(const std::filesystem::path& root) {
  std::int64_t least = figure_in(root / "proc/meminfo", "MemAvailable:").value_or(std::int64_t{1} << 30) * 1024;
  for (const std::filesystem::path& group : groups_for("memory", root)) {
    for (const auto& [file, used] : {std::pair("memory.max", "anon"), {"memory.limit_in_bytes", "total_rss"}}) {
      if (std::int64_t limit = 0; std::ifstream(group / file) >> limit)
        least = std::min(least, limit - figure_in(group / "memory.stat", used).value_or(0));
    }
  }
  return least;
}

}  // namespace bitlathe::cpu
