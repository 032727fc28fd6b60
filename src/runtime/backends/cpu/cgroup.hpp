#pragma once

#include <filesystem>
#include <optional>

namespace bitlathe::cpu {

// How many processors' time the process's cgroup and those above it allow, rounded up. `root` holds proc and sys.
std::optional<int> cgroup_limit(const std::filesystem::path& root = "/");

}  // namespace bitlathe::cpu
