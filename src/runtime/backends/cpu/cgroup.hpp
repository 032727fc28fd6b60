#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace bitlathe::cpu {

// How many processors' time the process's cgroup and those above it allow, rounded up. `root` holds proc and sys.
std::optional<int> cgroup_limit(const std::filesystem::path& root = "/");

// The bytes that the machine, and the container, could still give this process.
std::int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace bitlathe::cpu
